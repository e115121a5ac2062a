"""Parsing of model tables in the notations of spreadsheets, and writing of result tables."""

import csv

import numpy as np
import openpyxl
import pandas as pd
import pytest

import jaxbellman as jb
from jaxbellman.io import limits
from jaxbellman.io.files import read_model_file
from jaxbellman.io.tables import write_table

HEADER = ["state", "action", "next_state", "probability", "reward"]
ROWS = [
    ("NA", "go", "007", 0.25, 1250.5),
    ("NA", "go", "赤", 0.75, -2.125),
    ("NA", "café noir", "NA", 1, 0),
    ("007", "go", "赤", 1, 3),
    ("赤", "café noir", "end", 1, -1),
]
CANONICAL = "".join(",".join(map(str, row)) + "\n" for row in [HEADER, *ROWS])
EUROPEAN = CANONICAL.replace(",", ";").replace(".", ",")


@pytest.fixture
def load_text(tmp_path):
    def load_text(text, name="model.csv", **options):
        (tmp_path / name).write_bytes(text.encode(options.get("encoding", "utf-8")))
        return jb.load(tmp_path / name, **options)

    return load_text


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def assert_canonical_model(mdp):
    table = mdp.table()
    assert mdp.labels.states == ("NA", "007", "赤", "end")
    assert mdp.labels.actions == ("go", "café noir")
    assert table.terminal.tolist() == [False, False, False, True]
    assert table.rewards.tolist() == [311.03125, 0, 3, -1]
    rows = [[0, 0.25, 0.75, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    assert table.transitions.toarray().tolist() == rows


def map_lines(transform):
    return "".join(transform(line) + "\n" for line in CANONICAL.splitlines())


VARIANTS = {
    "canonical": CANONICAL,
    "semicolons": EUROPEAN,
    "thousands points": EUROPEAN.replace("1250", "1.250"),
    "thousands spaces": EUROPEAN.replace("1250", "1\u202f250"),
    "thousands commas": CANONICAL.replace("1250.5", '"1,250.50"'),
    "quoted decimal commas": map_lines(
        lambda line: ",".join(f'"{cell.replace(".", ",")}"' for cell in line.split(","))
    ),
    "tabs": CANONICAL.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CANONICAL.replace("\n", "\r\n"),
    "old line ends": CANONICAL.replace("\n", "\r"),
    "header": CANONICAL.replace("next_state", " Next State").replace("reward", "REWARD (€)"),
    "spaces": CANONICAL.replace(",", " , "),
    "order": map_lines(lambda line: ",".join(reversed(line.split(",")))),
    "extra columns": map_lines(lambda line: f'id,{line},"a, b"'),
    "trailing delimiters": CANONICAL.replace("\n", ",\n").replace("reward,", "reward"),
    "blank rows": CANONICAL.replace("\n", "\n\n,,,,\n  \n"),
    "title": "sep=;\nMy model, state of 2024;;;;\n\n" + EUROPEAN,
    "repeated header": CANONICAL.replace("007,go", ",".join(HEADER) + "\n007,go"),
    "percent and fraction": CANONICAL.replace("0.25", "25%").replace("0.75", "3/4"),
    "signs": CANONICAL.replace("-2.125", "−2.125").replace("-1", "($1.00)"),
    "CRAAM header": CANONICAL.replace("state,action,next_state", "idstatefrom,idaction,idstateto"),
    "alias beside the name": map_lines(lambda line: f"source,{line},target"),
    "pasted text": CANONICAL.replace("é ", "e\u0301\u00a0", 1),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_text_tables_give_the_same_model(load_text, variant):
    assert_canonical_model(load_text(VARIANTS[variant]))


def test_non_utf8_text_needs_encoding_option(load_text, tmp_path):
    assert_canonical_model(load_text(CANONICAL, "MODEL.TXT", encoding="utf-16"))
    (tmp_path / "model.csv").write_bytes(CANONICAL.replace("赤", "red").encode("cp1252"))
    with pytest.raises(jb.ModelError, match="Line 4 is not utf-8 text"):
        jb.load(tmp_path / "model.csv")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("reward", "payoff", "Line 1: the header has no column reward"),
        ("reward", "reward,Reward", "Line 1: more than one column"),
        ("reward", "reward,Done", "Line 1: the column done would be ignored"),
        ("0.25", "0,25", "Line 2 has 6 cells"),
        ("0.75", "0.65", "Line 2: The probabilities at state 'NA', action 'go' sum to 0.9"),
        ("go,赤,0.75", "Go,赤,0.75", "Line 2: .* sum to 0.25.* Are 'go' and 'Go' meant as one"),
        ("0.75", "-0.75", "Line 3: .* include -0.75"),
        ("0.75", "n/a", "Line 3: the probability 'n/a' is not"),
        ("-2.125", "NaN", "Line 3: the reward 'NaN' is not"),
        ("-2.125", '"1,2,3"', "Line 3: the reward '1,2,3' is not"),
        (",3\n", "\n", "Line 5: the reward is empty"),
        ("007,go", ",go", "Line 5: the state is empty"),
        ("007,go", '"007,go', "Line 5: "),
        ("end", "Na", "Line 6: the state 'Na' resembles 'NA'"),
        ("NA,café", "na,café", "Line 4: the state 'na' resembles 'NA'"),
        ("-1\n", "-1\nTotal,,,4,1250\n", "Line 7: the next_state is empty"),
        ("-1\n", "-1\nNA,terminal,,,1\n", "Line 7 makes state 'NA' terminal"),
        (CANONICAL, "", "None of the first 100 lines is a header"),
        (CANONICAL, ",".join(HEADER), "no transitions"),
    ],
)
def test_error_names_line_and_cause(load_text, old, new, message):
    with pytest.raises(jb.ModelError, match=f"model.csv. .*{message}"):
        load_text(CANONICAL.replace(old, new))


@pytest.mark.parametrize(
    ("rows", "reward"),
    [
        ("a,x,a,1,1.234", 1.234),
        ('a,x,a,1.0,"1,234"', 1234),
        ("a;x;a;1,0;1.234", 1234),
        ("a;x;a;1,000;1,234", 1.234),
        ("a;x;a;1;1.234\na;y;a;1;0.5", 1.234),
        ("a;x;a;1;1.234.567", 1234567),
        ("a;x;a;1;1,5E-3", 0.0015),
        ("a;x;a;1;1.234", None),
        ("a;x;a;1;1,234", None),
        ('a,x,a,1,"1,234"', None),
        ("a;x;a;1,0;1.234\na;y;a;1;0.5", None),
    ],
)
def test_ambiguous_separator_follows_other_cells_or_raises(load_text, rows, reward):
    text = rows[1].join(HEADER) + "\n" + rows
    if reward is None:
        with pytest.raises(jb.ModelError, match="Line 2: .* could be 1.234 or 1234"):
            load_text(text)
    else:
        assert load_text(text).rewards[0, 0] == reward


@pytest.mark.parametrize(
    ("first", "second", "labels"),
    [
        ("1", "0", (0, 1)),
        ("5", "-3.0", (5, -3)),
        ("7", "007", ("7", "007")),
        ("1.1", "1.10", ("1.1", "1.10")),
        ("null", "None", ("null", "None")),
        ("Aa", "aa", ("Aa", "aa")),
        ('"(0, 1)"', "'end'", ((0, 1), "end")),
    ],
)
def test_label_types_are_inferred_from_all_cells(load_text, first, second, labels):
    text = f"{','.join(HEADER)}\n{first},x,{second},1,0\n{second},x,{first},1,0"
    assert load_text(text).labels.states == labels


def test_workbook_with_title_notes_and_text_numbers_loads(tmp_path):
    rows = [(None, *row, "note") for row in [HEADER, *ROWS]]
    rows[1] = (None, "NA", "go", "007", "0,25", "1.250,5")
    path = write_workbook(
        tmp_path / "model.xlsx", notes=[["Read me"]], model=[["Title"], [], *rows]
    )
    book = openpyxl.load_workbook(path)
    book["model"]["B7"], book["model"]["B7"].number_format = 7, "000"
    book.save(path)
    assert_canonical_model(jb.load(path))


def test_number_cells_and_text_cells_name_the_same_state(tmp_path):
    rows = [HEADER, (1, 0, "0", 1, 2), (0.0, "0", 1, 1, 3)]
    mdp = jb.load(write_workbook(tmp_path / "model.xlsx", model=rows))
    assert (mdp.labels.states, mdp.labels.actions) == ((0, 1), (0,))
    assert mdp.rewards.tolist() == [[3], [2]]


def test_sheet_selection_and_error_cells_are_reported(tmp_path):
    broken = [HEADER, ("a", "x", "#REF!", 1, 0)]
    path = write_workbook(tmp_path / "model.xlsx", good=[HEADER, *ROWS], broken=broken)
    assert_canonical_model(jb.load(path, sheet="good"))
    for sheet, message in [
        (None, "Choose one with sheet="),
        ("other", "no sheet 'other'"),
        ("broken", "Line 2: the next_state is the error #REF!"),
    ]:
        with pytest.raises(jb.ModelError, match=message):
            jb.load(path, sheet=sheet)


def test_table_above_size_limit_is_neither_read_nor_saved(load_text, tmp_path, monkeypatch):
    mdp = load_text(CANONICAL)
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 100)
    with pytest.raises(jb.ModelError, match="the limit is 100"):
        load_text(CANONICAL)
    with pytest.raises(jb.ModelError, match="the limit is 100"):
        jb.save(mdp, tmp_path / "copy.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["model.csv"]


def test_craam_table_keeps_its_indices(load_text):
    rows = "1,0,0,1,2\n0,0,1,0.5,1\n0,0,2,0.5,1\n"
    mdp = load_text("idstatefrom,idaction,idstateto,probability,reward\n" + rows)
    assert mdp.labels.states == (0, 1, 2)
    assert mdp.rewards.tolist() == [[1], [2], [0]]


def test_shifted_row_before_ignored_column_raises(load_text):
    with pytest.raises(jb.ModelError, match="Line 2 has 7 cells"):
        load_text(",".join(HEADER) + ",note\na,x,a,1,1,5,\n")


def test_undeclared_terminal_states_are_reported(tmp_path):
    (path := tmp_path / "model.csv").write_text(CANONICAL + "sold,terminal,,,5\n", "utf-8")
    file = read_model_file(path)
    assert [file.mdp.labels.states[state] for state in file.inferred_terminal_states] == ["end"]
    jb.save(file.mdp, path)
    assert read_model_file(path).inferred_terminal_states == ()


def test_minimise_negates_rewards_and_terminal_values(load_text):
    table = load_text(CANONICAL + "end,terminal,,,5\n", minimise=True).table()
    assert table.rewards.tolist() == [-311.03125, 0, -3, 1]
    assert table.terminal_values.tolist() == [0, 0, 0, -5]


RESULTS = pd.DataFrame(
    {
        "=state": ["=1+1", "@a", "007", "#N/A", "赤\nb", (0, 1), -3],
        "value": [0.1 + 0.2, -1.5, np.nan, -np.inf, 0, 1, 2],
    }
)


def test_labels_in_a_written_sheet_are_text(tmp_path):
    write_table(RESULTS, tmp_path / "results.xlsx")
    labels, values = openpyxl.load_workbook(tmp_path / "results.xlsx").active.columns
    texts = ["=state", "=1+1", "@a", "007", "#N/A", "赤\nb", "(0, 1)"]
    assert [cell.value for cell in labels] == [*texts, -3]
    assert [cell.data_type for cell in labels] == ["s"] * 7 + ["n"]
    assert [cell.value for cell in values[1:5]] == [0.1 + 0.2, -1.5, None, "-inf"]


@pytest.mark.parametrize(("name", "delimiter"), [("results.csv", ","), ("results.tsv", "\t")])
def test_formulas_in_written_text_are_escaped(tmp_path, name, delimiter):
    write_table(RESULTS.set_index("=state"), tmp_path / name)
    with (tmp_path / name).open(encoding="utf-8-sig", newline="") as file:
        labels, values = zip(*csv.reader(file, delimiter=delimiter), strict=True)
    assert labels == ("'=state", "'=1+1", "'@a", "007", "#N/A", "赤\nb", "(0, 1)", "-3")
    assert values[1:5] == ("0.30000000000000004", "-1.5", "", "-inf")


@pytest.mark.parametrize(
    ("suffix", "label", "expected"),
    [
        (".csv", "x;=1+1", "x;'=1+1"),
        (".csv", 'x; "@a;-b', "x;' \"@a;'-b"),
        (".csv", "＝1+1", "'＝1+1"),
        (".csv", "x\n+1\t＠a", "x\n'+1\t'＠a"),
        (".tsv", "x,=1+1", "x,'=1+1"),
        (".tsv", "(0, -1)", "(0, -1)"),
    ],
)
def test_formula_after_another_delimiter_is_escaped(tmp_path, suffix, label, expected):
    write_table(pd.DataFrame({"state": [label]}), path := tmp_path / f"results{suffix}")
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file, delimiter="\t" if suffix == ".tsv" else ","))
    assert rows[1] == [expected]


def test_failed_write_preserves_existing_file(tmp_path):
    path = tmp_path / "results.xlsx"
    path.write_bytes(b"old")
    with pytest.raises(jb.ModelError, match="control character"):
        write_table(pd.DataFrame({"state": ["fine", "\x07"]}), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"
