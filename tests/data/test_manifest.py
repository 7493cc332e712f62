import csv
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pov_prompts._utils.errors import InputError
from pov_prompts.data import table
from pov_prompts.data.manifest import Row, parse_manifest, read_manifest, write_manifest

CLEAN = "video,view,label,start,end\nclips/a.mp4,front,NA,1.5,62.25\nclips/b.mp4,side,007,,\n"
quick = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "m.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_manifest(tmp_path / "m.csv", **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", "\n\n,,,,\n"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace(",", ";").replace("1.5", "1,5").replace("62.25", "62,250"),
        CLEAN.replace("1.5", '"1,5"'),
        CLEAN.replace("1.5", "00:00:01.50").replace("62.25", "1:02.25"),
        CLEAN.replace("video,view,label", "Video,VIEW,Label"),
        CLEAN.replace("clips/b", "video,view,label,start,end\nclips/x/../b"),
        CLEAN.replace("clips/b", "\ufeffvideo,view,label,start,end,\nclips/b"),
        "Video,,,,\nMade in March\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
    ],
)
def test_spreadsheet_forms_give_the_clean_rows(read, tmp_path, text):
    assert read(text).rows == [
        Row(tmp_path / "clips/a.mp4", "front", "NA", start=1.5, end=62.25),
        Row(tmp_path / "clips/b.mp4", "side", "007"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header row"),
        ("video,view\n", "no rows"),
        ("video,camera\na,b\n", "no column 'view'. It has 'video', 'camera'"),
        ("video,view,View\na,b,c\n", "more than one column 'view'"),
        ("video,view,start,stop\na,b,1,2\n", "no column 'end'"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("1.5", "1,5"), "row 2: expected 5 cells but found 6"),
        (CLEAN.replace("007,,", "007"), "row 3: expected 5 cells but found 3"),
        (CLEAN.replace("NA", '"NA'), "row 2: unexpected end"),
        (CLEAN.replace("62.25", '"1,234"'), "row 2: '1,234' could be 1.234 or 1234"),
        (CLEAN.replace("62.25", "01:30"), "row 2: '01:30' is not a clear time"),
        (CLEAN.replace("62.25", "nan"), "row 2: 'nan' is not a number"),
        (CLEAN.replace("62.25", "1.5"), "row 2: the end, 1.5 s, is not after"),
        (CLEAN.replace("1.5", "-1"), "row 2: the start, -1 s, is negative"),
        (CLEAN.replace("side", ""), "row 3: the 'view' cell is empty"),
        (CLEAN.replace("side", "Front"), "row 3: view 'Front' differs from the earlier 'front'"),
        (CLEAN.replace("007", "N A"), "row 3: label 'N A' differs from the earlier 'NA'"),
        (CLEAN.replace("side", "front\u200b"), r"row 3: view 'front\\u200b' differs from"),
        (CLEAN.replace("NA", "NA\0"), r"row 2: label 'NA\\x00' holds a control character"),
        (CLEAN.replace("side", "\x1b[32mside"), r"row 3: view '\\x1b.32mside' holds a control"),
        ("video,view,Start (s)\na,b,1\na,b,2\n", r"row 3: a has more than one 'start \(s\)'"),
        ("video,view,label,t0\na,b,x,1\na,b,y,1\n", "row 3: a has more than one label"),
        ("video,view,label,start,end\na,b,,,\na,b,x,,\na,b,y,,\n", "row 4: a has more than one"),
        ("video,view,von,bis\na,b,0:01,0:02\na,b,0:03,0:04\n", "row 3: .* one 'von', 'bis'"),
        ("video,view,verb,noun\na,b,open,\n", "row 2: .* both a 'verb' and a 'noun'"),
        ("video,view,fps\na,b,0\n", "row 2: 'fps' is 0"),
    ],
)
def test_faults_name_the_file_row_and_cause(read, text, message):
    with pytest.raises(InputError, match=r"m\.csv.*" + message):
        read(text)


def test_all_faulty_rows_are_found_in_one_reading(tmp_path):
    (tmp_path / "m.csv").write_text('title\nvideo,view,note\n,a,"two\nlines"\nb,b,\n\nc,,\n')
    manifest, faults = parse_manifest(tmp_path / "m.csv")
    assert [row.line for row in manifest.rows] == [5]
    assert ["row 3" in faults[0], "row 7" in faults[1], len(faults)] == [True, True, 2]


def test_a_misnamed_time_column_is_pointed_out(read, capsys):
    read("video,view,Start (s),End (s)\na,b,1,2\n")
    assert "'start (s)' is ignored" in capsys.readouterr().err


def test_a_video_may_be_listed_twice_if_nothing_suggests_segments(read):
    assert len(read("video,view,label,id\na,b,x,1\na,b,x,2\n").rows) == 2
    assert len(read("video,view,label,start,end\na,b,x,0,\na,b,y,0,\n").rows) == 2


def test_events_belong_to_their_recording(read, capsys):
    header = "video,view,event,recording\n"
    rows = read(header + "a,front,1,ann\nb,side,1,ann\nc,front,1,bob\nd,front,,bob\n").rows
    assert rows[0].moment == rows[1].moment != rows[2].moment and rows[3].moment is None
    assert not capsys.readouterr().err
    read(header + "a,front,1,a\nb,side,1,b\n")
    assert "row 3: event '1' is also in another recording" in capsys.readouterr().err


def test_a_video_or_folder_is_not_taken_for_a_manifest(tmp_path):
    (tmp_path / "a.MP4").write_bytes(b"\0\0\0 ftyp\xff")
    for path, kind in ((tmp_path / "a.MP4", "video"), (tmp_path, "folder")):
        with pytest.raises(InputError, match=f"is a {kind}, but a manifest is needed"):
            read_manifest(path)


def test_too_many_rows_are_refused(read, monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 2)
    with pytest.raises(InputError, match="more than 2 rows"):
        read(CLEAN)


def test_verb_and_noun_make_the_label_unless_it_is_given(read):
    rows = read("video,label,verb,noun\na,,open,jar\nb,None,open,box\nc,,,\n", require_view=False)
    assert [row.label for row in rows.rows] == ["open jar", "None", None]
    assert rows.views == [""]


def test_an_accent_is_one_letter_however_it_is_encoded(read):
    assert read("video,view\na,cafe\u0301\nb,caf\u00e9\n").views == ["caf\u00e9"]


def test_select_keeps_order_and_lists_known_views(read):
    manifest = read("video,view\n1,c\n2,a\n3,b\n4,c\n")
    assert manifest.select(["a", "c"]).views == ["c", "a"]
    with pytest.raises(InputError, match=r"no view 'd'\. Its views are 'c', 'a', 'b'"):
        manifest.select(["a", "d"])


def test_written_paths_are_relative_and_formulas_are_text(tmp_path):
    rows = [Row(tmp_path / "v/a.mp4", "=1+1", "@x", extra={"note": "-2+3", "gain": "-2.5"})]
    path = tmp_path / "lists/m.csv"
    write_manifest(path, rows)
    assert list(csv.reader(path.read_text().splitlines())) == [
        ["video", "view", "label", "note", "gain"],
        ["../v/a.mp4", "'=1+1", "'@x", "'-2+3", "-2.5"],
    ]
    with pytest.raises(InputError, match="already exists"):
        write_manifest(path, [])
    assert read_manifest(path).rows == rows


def test_empty_columns_are_written_if_asked_for(tmp_path):
    write_manifest(tmp_path / "m.csv", [Row(tmp_path / "a.mp4", "top")], columns=("note", "label"))
    assert (tmp_path / "m.csv").read_text().split() == ["video,view,label,note", "a.mp4,top,,"]


names = st.text("a1é ,;\t\n\"'=+-@.<", min_size=1, max_size=6).map(str.strip).filter(bool)


@quick
@given(names, names, names, st.floats(0, 1e5), st.floats(1e-3, 1e3))
def test_rows_round_trip(view, label, note, start, length):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        video, end = folder / f"{label}.mp4", start + length
        row = Row(video, view, label, start=start, end=end, event=note, extra={"note": note})
        write_manifest(folder / "m.csv", [row])
        assert read_manifest(folder / "m.csv").rows == [row]


@quick
@given(st.integers(0, len(CLEAN)), st.integers(0, 5), st.text(',;"\n\r\0:.e9-é\\', max_size=5))
def test_damage_gives_sound_rows_or_a_message(position, length, insertion):
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "m.csv")
        path.write_bytes((CLEAN[:position] + insertion + CLEAN[position + length :]).encode())
        try:
            rows = read_manifest(path).rows
        except InputError as error:
            assert "m.csv" in str(error)
        else:
            assert all(r.view and 0 <= (r.start or 0) < (r.end or 1e999) for r in rows)
