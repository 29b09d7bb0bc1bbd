from sklearn.datasets import load_digits

from starter.data.digits import digits


def test_the_split_holds_each_of_scikit_learns_digits_once():
    data, (images, labels) = digits(), load_digits(return_X_y=True)
    ours = [
        (*(example["inputs"].ravel() * 16), example["label"])
        for source in (data.train, data.eval)
        for example in source
    ]
    assert (len(data.train), len(data.eval)) == (1437, 360)
    assert sorted(ours) == sorted((*x, y) for x, y in zip(images, labels, strict=True))
