"""`doctor` times a recipe whose data and models are here, or says why it cannot."""

from support.small_sample import small_sample


def test_doctor_gives_the_estimate_or_the_reason_for_none(sample, tmp_path, toys, cli):
    (data := tmp_path / "few").mkdir()
    command = ("doctor", "--data", small_sample(sample, data), "--tagger")
    assert cli(*command, "nearest", "--no-trial", "--json").json["estimate"] is None
    assert "pass --data" in cli("doctor", "--tagger", "nearest").out
    assert not toys
    assert "Time:   about" in cli(*command, "nearest").out
    failed = cli(*command, "faulty:fault=few").out
    assert "The build could not be timed." in failed
    assert "Time:" not in failed
