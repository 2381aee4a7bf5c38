import pytest

from nas3d import Nas3dError
from nas3d.artifacts.config import parse_overrides
from nas3d.train.config import fresh_space, load_config


def load(tmp_path, text, *words):
    (tmp_path / "c.yaml").write_bytes(text.encode())
    return load_config(tmp_path / "c.yaml", parse_overrides(words))


def test_values_as_people_type_them(tmp_path):
    text = (
        "\ufeffSteps: 1e3\r\nlearning-rate: 3e-3\r\ncrop: 128X256\r\nDevice: CPU\r\nseed: 010\r\n"
    )
    config, task = load(tmp_path, text, "validation_size=[64, 96]")
    assert (config.steps, config.learning_rate, config.device, config.seed) == (
        1000,
        3e-3,
        "cpu",
        10,
    )
    assert (task.options.crop, task.options.validation_size) == ((128, 256), (64, 96))


def test_names_in_another_letter_case_are_the_same_names(tmp_path):
    config, task = load(tmp_path, "steps: 1\ntask: Stereo\nspace: Elastic_Stereo")
    assert (config.task, fresh_space(config, task).name) == ("stereo", "elastic_stereo")


def test_a_length_on_the_command_line_replaces_the_files(tmp_path):
    config, _ = load(tmp_path, "steps: 9", "minutes=3")
    assert (config.steps, config.minutes) == (None, 3)


def test_paths_start_at_the_file_that_names_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    assert load(tmp_path, "steps: 1\ndata: 2006_01")[0].data == (str(tmp_path / "2006_01"),)
    assert load(tmp_path, "steps: 1", "data=a #b")[0].data == (str(tmp_path.parent / "a #b"),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stepz: 3", "unknown key 'stepz'; did you mean 'steps'"),
        ("steps: 0", "'steps' must be a whole number of at least 1, not '0'"),
        ("steps: 2.5", "whole number"),
        ("minutes: 1,5", "'minutes' must be a number"),
        ("steps: 1\nreal_share: 2", "from 0 to 1"),
        ("steps: 1\ncrop: 160", "2 numbers"),
        ("steps: 1\ndevice: tpu", "one of auto, cpu, cuda"),
        ("steps: 1\ntask: mri", "'task' must be one of stereo, ct"),
        ("steps: 1\nsteps: 2", "'steps' is set twice"),
        ("steps: 1\nminutes: 1", "either 'steps' or 'minutes'"),
        ("- steps", "'key: value' lines"),
        ("steps: [", "not valid YAML"),
        ("steps: " + "[" * 5000, "over 16 levels"),
        ("steps: [&a 1" + ", *a" * 65 + "]", "over 64 aliases"),
        ("steps: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("#" * 70000, "larger than a config may be"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_config_names_the_file_and_the_cause(tmp_path, text, message):
    with pytest.raises(Nas3dError, match=rf"c\.yaml.*{message}"):
        load(tmp_path, text)


def test_an_unknown_name_lists_the_shipped_configs():
    with pytest.raises(Nas3dError, match=r"neither a config file nor a shipped config \(.*stereo"):
        load_config("sterio", {})
