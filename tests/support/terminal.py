"""Driving `refengine chat` as a person does, through a pseudo-terminal."""

import re
import sys

import pexpect


class ChatTerminal:
    def __init__(self, *arguments):
        command = ["-P", "-m", "refengine", "chat", *map(str, arguments)]
        self.child = pexpect.spawn(sys.executable, command, encoding="utf-8", timeout=180)
        self.child.expect_exact("> ")

    def type(self, keys):
        self.child.send(keys)
        return self.answer()

    def answer(self):
        """The text shown, the prompt tokens that were decoded, and those that were reused."""
        self.child.expect(r"\[(\d+) prompt tokens([^\n]*)\][^\n]*\n[^\n]*> ")
        reused = re.search(r"(\d+) more reused", self.child.match[2])
        return self.child.before, int(self.child.match[1]), int(reused[1]) if reused else 0

    def leave(self):
        self.child.sendeof()
        self.child.expect(pexpect.EOF)
        return self.child.wait()
