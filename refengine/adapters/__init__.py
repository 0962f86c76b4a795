"""Two engines behind the protocol of docs/oracle/check-a-port.md, to use and to copy.

Neither imports anything of refengine. Run one as `--engine "python -m refengine.adapters.NAME"`.
"""
