from harness.launch.environment import _processor


def test_generations_that_share_a_name_are_different_hardware(tmp_path):
    for family in (25, 26):
        (tmp_path / str(family)).write_text(f"cpu family\t: {family}\nmodel\t\t: 1\nmodel name\t: AMD EPYC\n\n")
    assert [_processor(tmp_path / name) for name in ("25", "26")] == ["AMD EPYC (25/1)", "AMD EPYC (26/1)"]
