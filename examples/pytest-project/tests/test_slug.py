from slug import slugify


def test_words_are_joined():
    assert slugify("Hello, World!") == "hello-world"


def test_nothing_is_left_of_punctuation():
    assert slugify("?!") == ""
