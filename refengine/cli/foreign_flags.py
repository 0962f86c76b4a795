"""Refusing llama.cpp's flags by name where a command lacks them.

Many have one dash and several letters. Left to itself, click would read `-ngl` as `-n gl`.
"""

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


def refuse_foreign_flags(command: click.Command, arguments: list[str]) -> None:
    options = [each for each in command.params if isinstance(each, click.Option)]
    own = {flag: each for each in options for flag in (*each.opts, *each.secondary_opts)}
    words = iter(arguments)
    for word in words:
        if word == "--":
            return
        if word in own and not own[word].is_flag:
            next(words, None)  # its value, which may look like anything
        elif (flag := word.partition("=")[0]) in _LLAMA_CPP and flag not in own:
            raise click.UsageError(f"{flag} is a flag of llama.cpp that {command.name} lacks")
