import numpy as np
import pytest

from tests.harness import PLAIN, Run
from trainkeel import UsageError
from trainkeel.base.faults import Fault
from trainkeel.data.reading import read

Image = pytest.importorskip("PIL.Image")

from trainkeel.data.readers.image_folder import image_folder  # noqa: E402


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def pets(root, count=5, classes=("cat", "dog")):
    rng = np.random.default_rng(0)
    for name in classes:
        for i in range(count):
            pixels = rng.integers(256, size=(9 + i, 12, 3), dtype=np.uint8)
            save(Image.fromarray(pixels), root / name / f"{i}.png")
    return str(root)


def test_every_mode_size_and_ending_gives_the_same_grey(tmp_path):
    grey = Image.new("L", (30, 20), 100)
    images = {
        "a.JPG": grey.resize((400, 300)).convert("RGB"),
        "b.jpeg": grey.convert("CMYK"),
        "c.PNG": grey.convert("RGB").quantize(),
        "d.png": Image.fromarray(np.full((3, 5), 100 * 257, np.uint16)),
        "e.png": Image.new("RGBA", (8, 8), (0, 0, 0, 155)),
        "f.Tif": Image.fromarray(np.full((8, 8), 100 / 255, np.float32)),
        "g.gif": grey,
        "deeper/h.bmp": grey,
    }
    for name, image in images.items():
        save(image, tmp_path / "grey" / name)
    for stray in (".DS_Store", "README", "grey/._a.JPG", "grey/Thumbs.db", "grey/notes.txt"):
        (tmp_path / stray).write_bytes(b"\0\1")
    for hidden in (".ipynb_checkpoints", "__MACOSX"):
        save(grey, tmp_path / hidden / "a.png")
    for channels in (1, 3):
        data = image_folder(str(tmp_path), eval_fraction=0, size=8, channels=channels)
        pixels = np.stack([data.train[i]["inputs"] for i in range(len(data.train))])
        assert (data.class_names, pixels.dtype) == (["grey"], np.uint8)
        assert pixels.shape == (8, 8, 8, channels) and abs(pixels.astype(int) - 100).max() <= 1


@pytest.mark.parametrize(
    ("dtype", "white"),
    [("u2", 255), ("u2", 4095), ("u2", 65535), ("i4", 255), ("i4", 2**30), ("f4", 255), ("f4", 1)],
)
def test_deep_images_keep_their_range_on_one_scale(dtype, white, tmp_path):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    for name, share in {"a": 1, "b": 0.05}.items():
        save(Image.fromarray((ramp * share * white).astype(dtype)), tmp_path / name / "1.tif")
    keys = {"eval_fraction": 0, "size": 8, "channels": 1}
    data = image_folder(str(tmp_path), **keys)
    later = image_folder("gone", **keys, derived=data.derived, predict_path=str(tmp_path / "b"))
    for example, share in [(data.train[0], 1), (data.train[1], 0.05), (later.eval[0], 0.05)]:
        assert np.abs(example["inputs"][..., 0] - ramp * share * 255).max() <= 1
    dimmer = image_folder(str(tmp_path), **keys, white=3 * white).train
    assert dimmer[0]["inputs"].max() == 85 and dimmer.fingerprint() != data.train.fingerprint()


def test_what_is_left_out_is_named(tmp_path, caplog):
    pets(tmp_path / "train")
    pets(tmp_path / "val", 1)
    save(Image.new("L", (8, 8)), tmp_path / "test" / "1.png")
    save(Image.new("L", (8, 8)), tmp_path / "train" / "fox" / "1.pcx")
    data = image_folder(str(tmp_path))
    assert (data.class_names, list(data.sets)) == (["cat", "dog"], ["train", "eval"])
    for said in ("test has no labels", "classes ['fox']", "Leaving out 1 other files"):
        assert said in caplog.text


def test_an_eval_folder_among_the_classes_is_not_trained_on(tmp_path):
    data = image_folder(pets(tmp_path), pets(tmp_path / "held", 1))
    assert (data.class_names, len(data.train), len(data.eval)) == (["cat", "dog"], 10, 2)


def test_a_test_folder_with_no_labels_is_no_class(tmp_path):
    assert image_folder(pets(tmp_path, 5, ["cat", "dog", "test_images"])).num_classes == 2


def test_each_image_is_in_one_fold(tmp_path):
    sets = [image_folder(pets(tmp_path), folds=5, fold=fold).eval for fold in range(5)]
    assert len({images.origin(i) for images in sets for i in range(len(images))}) == 10
    assert all(images.labels.tolist() == [0, 1] for images in sets)


def test_images_with_no_labels_carry_their_names(tmp_path):
    pets(tmp_path, 1)
    for path, names in {
        tmp_path: ["cat/0.png", "dog/0.png"],
        tmp_path / "cat/0.png": ["0.png"],
    }.items():
        source = image_folder("gone", predict_path=str(path)).eval
        assert [source[i]["file"] for i in range(len(source))] == names
        assert source[0].keys() == {"inputs", "file"}


def test_a_photo_is_turned_as_its_camera_says(tmp_path):
    upright = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    save(Image.fromarray(np.rot90(upright)), tmp_path / "a" / "1.png", exif=exif)
    assert (
        image_folder(str(tmp_path), eval_fraction=0, size=8).train[0]["inputs"] == upright
    ).all()


def test_broken_images_are_named_before_training(tmp_path):
    image_folder(path := pets(tmp_path))
    photo = save(Image.effect_noise((99, 99), 50), tmp_path / "dog" / "torn.jpg")
    photo.write_bytes(photo.read_bytes()[:2000])
    (tmp_path / "cat" / "page.png").write_text("<html>")
    with pytest.raises(UsageError, match=r"page\.png is broken(.|\n)*torn\.jpg is broken"):
        image_folder(path)


def test_train_and_val_folders_share_the_training_classes(tmp_path):
    pets(tmp_path / "train")
    pets(tmp_path / "Val", 2, ["dog"])
    pets(tmp_path / "test", 1)
    data = image_folder(str(tmp_path))
    assert (len(data.train), data.eval.labels.tolist(), len(data.evals["test"])) == (10, [1, 1], 2)
    pets(tmp_path / "Val", 1, ["fox"])
    with pytest.raises(UsageError, match="class 'fox', which training doesn't have"):
        image_folder(str(tmp_path))
    with pytest.raises(UsageError, match="a folder of images for each class"):
        image_folder(str(tmp_path / "train" / "cat"))


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        ("Training", "Test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("pets/train", "pets/val"),
        ("TrainSet", "validation_set"),
    ],
)
def test_sets_are_found_under_other_names_and_wrappers(train, held_out, tmp_path):
    pets(tmp_path / train, 2)
    pets(tmp_path / held_out, 1)
    data = image_folder(str(tmp_path))
    assert (data.class_names, len(data.train), len(data.eval)) == (["cat", "dog"], 4, 2)


def test_classes_are_found_under_a_wrapper_and_logged(tmp_path, caplog):
    caplog.set_level("INFO")
    names = ["ant", "bullet_train", "cat", "dog", "test_tube"]
    pets(tmp_path / "all" / "unzipped", 2, names)
    pets(tmp_path / "other" / "dog", 1, ["puppies"])
    data = image_folder(str(tmp_path / "all"), str(tmp_path / "other"))
    assert (data.class_names, data.eval.labels.tolist()) == (names, [3])
    assert "Classes: ant, bullet_train" in caplog.text


def test_sets_are_not_taken_for_classes_in_silence(tmp_path, caplog):
    for name in ("a/Lernen", "a/Probe", "b/train_1", "b/train_2", "b/test"):
        pets(tmp_path / name, 1)
    image_folder(str(tmp_path / "a"), eval_fraction=0)
    assert "Are they sets?" in caplog.text
    with pytest.raises(UsageError, match=r"has the sets.*data\.eval_path"):
        image_folder(str(tmp_path / "b"))
    pets(tmp_path / "d" / "cat", 1, ["train", "test"]), pets(tmp_path / "d", 1, ["dog"])
    with pytest.raises(UsageError, match="inside a class"):
        image_folder(str(tmp_path / "d"))
    assert image_folder(pets(tmp_path / "e", 5, ["beaker", "blood_test"])).num_classes == 2
    with pytest.raises(UsageError, match="a folder of images for each class"):
        image_folder(pets(tmp_path / "c", 1, ["train", "test"]))


def test_the_split_is_recorded_and_a_moved_image_changes_the_fingerprint(tmp_path):
    data = image_folder(path := pets(tmp_path), flip=True)
    assert [tmp_path / name for name in data.derived["split"]["held_out"]] == data.eval.files
    assert data.eval.labels.tolist() == [0, 1] and not {*data.eval.files} & {*data.train.files}
    assert hasattr(data.train, "augment") and not hasattr(data.eval, "augment")
    plain, seeds = data.train[0]["inputs"], [[seed] for seed in range(8)]
    seen = {row.tobytes() for row in read(data.train, [0] * 8, seeds)["inputs"]}
    assert seen == {plain.tobytes(), plain[:, ::-1].tobytes()}
    before = image_folder(path, eval_fraction=0).train.fingerprint()
    (tmp_path / "cat" / "4.png").rename(tmp_path / "dog" / "-.png")  # the order of files stays
    assert image_folder(path, eval_fraction=0).train.fingerprint() != before


@pytest.mark.slow
def test_augmented_training_resumes_exactly(tmp_path):
    job = (*PLAIN, "data=image_folder", f"data.path={pets(tmp_path / 'pets')}", "data.size=4")
    job += ("optimizer.lr=1e-8",)  # this backend doesn't scale pixels
    augmented = (*job, "data.flip=true", "data.shift=1")
    whole, run = Run(tmp_path / "whole", *augmented), Run(tmp_path / "run", *augmented)
    whole.train()
    run.train(fault=Fault("SIGTERM", "step", 13), code=75)
    assert "Resuming from step" in run.train("data.workers=1").output
    run.assert_equals(whole)
