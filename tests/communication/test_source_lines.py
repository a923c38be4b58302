from collab.communication.source_lines import is_users


def test_a_library_on_pythonpath_is_not_the_users_code(tmp_path, monkeypatch):
    (tmp_path / "library-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    files = ["library/deep/code.py", "mine/code.py", "train.py"]
    assert [is_users(str(tmp_path / name)) for name in files] == [False, True, True]
