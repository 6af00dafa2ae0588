import pytest


@pytest.fixture(scope="module")
def unbroken(example, fashion):
    return example("fashion_mlp", fashion, "--epochs", 4)


def test_the_mlp_learns(unbroken):
    assert unbroken.printed("test accuracy") > 0.7


def test_the_last_step_runs_at_the_final_rate_though_epochs_shrink(unbroken):
    assert "238 + 119 + 60 + 30 = 447 steps" in unbroken.output
    final_rate = unbroken.printed("OneCycleLR's final rate")
    assert unbroken.printed("last step's rate") == final_rate == pytest.approx(2e-3 / 25 / 1e4)


def test_a_resumed_run_equals_the_unbroken_one(example, fashion, unbroken):
    example("fashion_mlp", fashion, "--epochs", 4, crash_at=300).assert_equals(unbroken)


def test_a_finished_run_reports_its_result_again(example, fashion, unbroken):
    again = example("fashion_mlp", fashion, "--epochs", 4, folder=unbroken.folder)
    assert again.output == unbroken.output


def test_a_missing_data_folder_is_named(example, tmp_path):
    with pytest.raises(SystemExit, match=r"no train-images.* in .*nowhere; docs/examples.md"):
        example("fashion_mlp", tmp_path / "nowhere")
