import hopool


def test_inspect_reports_classes_copies_formats_and_failures(textures_copy, tmp_path):
    (textures_copy / "moon/copy.png").write_bytes((textures_copy / "brick/brick00.png").read_bytes())
    (textures_copy / "moon/bad.jpg").write_text("?")
    text = "\n".join(hopool.inspect(textures_copy, sheet=tmp_path / "sheet.html", quiet=True))
    for expected in (
        "38 images",
        "moon (14)",
        "1 in another class: brick/brick00.png = moon/copy.png",
        "8-bit grey (37)",
        "failed: moon/bad.jpg",
    ):
        assert expected in text
    assert (tmp_path / "sheet.html").read_text("utf-8").count("data:image/jpeg") == 37
