"""Reading flags as llama.cpp spells them, and refusing by name those that a command lacks.

Many have one dash and several letters. Left to itself, click would read `-ngl` as `-n gl`.
"""

from itertools import islice

import click

_LLAMA_CPP = frozenset(
    """
    -Cb -Cbd -Cd -Cr -Crb -Crbd -Crd -ag -bf -bs -cb -cl -cmoe -cmoed -cms -cnv -co -cram -ctk
    -ctkd -ctv -ctvd -ctxcp -decay-epochs -dev -devd -dr -epochs -fa -fit -fitc -fitp -fitt -gan
    -gaw -hf -hfd -hff -hfr -hfrd -hft -if -jf -kvo -kvu -lcd -lcs -lm -lr -lr-min -lv -lzm -md -mg
    -mli -mm -mmdev -mmu -mu -ncffn -ncmoe -ncmoed -ngl -ngld -nkvo -no-ag -no-cnv -no-kvu -nocb -np
    -npl -npp -nr -ns -ntg -ofreq -opt -ot -otd -pps -ptc -rea -sm -sp -sps -st -sys -sysf -tb -tbd
    -td -tgs -to -ts -ub -val-split -wd
    """.split()
)


_HUB_FLAGS, _FILE_FLAGS = {"-hf", "-hfr", "--hf-repo"}, {"-m", "--model"}


def own_spelling(command: click.Command, arguments: list[str]) -> list[str]:
    """The arguments with --ctx_size as --ctx-size, unless one of them has to be refused."""
    options = [each for each in command.params if isinstance(each, click.Option)]
    own = {flag: each for each in options for flag in (*each.opts, *each.secondary_opts)}
    spelt, seen, words = [], set(), iter(arguments)
    for word in words:
        if word == "--":
            spelt += [word, *words]
            break
        flag, equals, value = word.partition("=")
        if flag.startswith("--") and flag.replace("_", "-") in own:
            flag = flag.replace("_", "-")
        spelt.append(flag + equals + value)
        if flag in own:
            seen.add(flag)
            if not (equals or own[flag].is_flag or own[flag].name == "color"):
                spelt += islice(words, 1)  # its value, which may look like anything
        elif flag in _LLAMA_CPP:
            raise click.UsageError(f"{flag} is a flag of llama.cpp that {command.name} lacks")
    if seen & _HUB_FLAGS and seen & _FILE_FLAGS:  # one option here, but two in llama.cpp
        raise click.UsageError("give only one of -m and -hf, such as -hf owner/name/file.gguf")
    return spelt
