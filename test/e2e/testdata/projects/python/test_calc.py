import sys
import unittest

from calc import add


class Calc(unittest.TestCase):
    def test_add(self):
        self.assertEqual(add(40, 2), 42, "wrong sum")

    def test_the_interpreter_is_the_developers(self):
        self.assertIn(".pyenv", sys.base_prefix)
