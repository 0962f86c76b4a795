"""Reading flags as llama.cpp spells them, and refusing by name those that a command lacks.

Many have one dash and several letters. Left to itself, click would read `-ngl` as `-n gl`. It
needs no help with the others: it refuses an unknown `-x` or `--flag` by name.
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


def own_spelling(command: click.Command, arguments: list[str]) -> list[str]:
    """The arguments with --ctx_size as --ctx-size, unless one of them has to be refused."""
    options = [each for each in command.params if isinstance(each, click.Option)]
    own = {flag: each for each in options for flag in (*each.opts, *each.secondary_opts)}
    spelt: list[str] = []
    words = iter(arguments)
    for word in words:
        if word == "--":
            return [*spelt, word, *words]
        flag, equals, value = word.partition("=")
        if flag.startswith("--") and flag.replace("_", "-") in own:
            flag = flag.replace("_", "-")
        spelt.append(flag + equals + value)
        if flag in own and not (equals or own[flag].is_flag or own[flag].count):
            spelt += islice(words, own[flag].nargs)  # its value, which may look like anything
        elif flag not in own and flag in _LLAMA_CPP:
            raise click.UsageError(f"{flag} is a flag of llama.cpp that {command.name} lacks")
    return spelt


def refuse_before_command(arguments: list[str]) -> None:
    """There, click would take -hf for -h, print the help and report success."""
    if arguments and arguments[0] in _LLAMA_CPP:
        raise click.UsageError(f"name a command, such as run or chat, before {arguments[0]}")
