import unittest

from answer import ANSWER
from calc import add


class Calc(unittest.TestCase):
    def test_add(self):
        self.assertEqual(add(40, 2), ANSWER, "wrong sum")
