// SPDX-License-Identifier: MPL-2.0

use super::*;

/// The cells of one column, or the error.
fn column(file: impl AsRef<[u8]>, name: &str) -> Result<Vec<String>, String> {
    let read = || {
        let table = Table::parse(file.as_ref())?;
        let position = table.find(name)?.ok_or_else(|| table.no_such_column(name))?;
        Ok((0..table.row_count())
            .map(|row| table.cell(row, position).to_owned())
            .collect())
    };
    read().map_err(|error: Error| error.to_string())
}

#[test]
fn every_way_of_saving_gives_the_same_cells() {
    let utf16 = "\u{feff}name\trate\r\na, b\t007\r\nc\t1e3\r\n".encode_utf16();
    let utf16: Vec<u8> = utf16.flat_map(u16::to_le_bytes).collect();
    for file in [
        &b"name,rate\n\"a, b\",007\nc,1e3"[..],
        b"\xef\xbb\xbfName;RATE\r\na, b;007\r\n\r\n;\r\nc;1e3\r\n",
        b"sep=|\nname|rate\na, b|007\nc|1e3\n",
        b"\n,,\n,name , rate,,\n0,\"a, b\", 007 ,,\n1,c,1e3\n",
        b"\"name\",\"rate\"\r\"a, b\",\"007\"\r\"\",\"\"\rname,rate\rc,1e3,\r",
        b"{\"name\": \"a, b\", \"rate\": \"007\"}\n\n{\"rate\": 1e3, \"name\": \"c\", \"note\": 1}\n",
        b"[\n {\"name\": \"a, b\", \"rate\": \"007\"},\n {\"name\": \"c\", \"rate\": 1e3}\n]",
        &utf16,
    ] {
        let shown = String::from_utf8_lossy(file);
        assert_eq!(column(file, "name").unwrap(), ["a, b", "c"], "{shown}");
        assert_eq!(column(file, "Rate").unwrap(), ["007", "1e3"], "{shown}");
    }
}

#[test]
fn cells_stay_text() {
    let cells = column("x\n{x}\n5\" disk, old\n\" \"\"é\"\"\n\"\n\"\"\n#1\n\"1,5\"\nx\n", "x").unwrap();
    assert_eq!(cells, ["{x}", "5\" disk, old", " \"é\"\n", "", "#1", "1,5", "x"]);
    let cells = column("{\"x\": null} {\"x\": [1, 2.50]} {\"x\": \"\\u00e9\"}", "x").unwrap();
    assert_eq!(cells, ["", "[1, 2.50]", "é"]);
}

#[test]
fn letter_case_counts_only_between_names_that_differ_in_nothing_else() {
    assert_eq!(column("T,t\n300,1\n", "t").unwrap(), ["1"]);
    assert_eq!(column("Größe,a,a\n1,2,3\n", "GRÖßE").unwrap(), ["1"]);
}

#[test]
fn a_fault_is_named_with_its_line() {
    for (file, cause) in [
        ("", "no rows"),
        ("a,b\n", "no rows"),
        ("PK\x03\x04", "save the sheet as CSV"),
        ("a,b\n\n\"1\n\",2\n3\n", "line 5 has 1 cell, but"),
        ("a,b\n1,5,2\n", "line 2 has 3 cells"),
        ("a,b\n1,\"2\n3,4\n", "line 2 has a quote that is not closed"),
        ("a\tb\n\"1\" x\t2\n", "line 2 has a quote"),
        ("b,a\n1, \"2\"\n", "line 2 has a blank"),
        ("a;b\n1;x\n2,5E-3;y\n", "line 3 has 2,5E-3 in the column a"),
        ("a,a\n1,2\n", "columns 1 and 2 are both named a"),
        ("Runs,\n,\nb,a\n1,2\n", "if line 3 names the columns"),
        ("# Runs\nb,a\n\"1, 2\",3\n", "names only the column \"# Runs\""),
        ("Runs\nb,a\n1,2\n", "if line 2 names the columns"),
        ("{\"a\": 1}\n{\"b\": 1}\n", "line 2 has no key \"a\""),
        ("{\"b\": 1}\n{\"a\": 1}\n", "line 1 has no key \"a\""),
        ("{\"a\": 1, \"a\": 2}", "twice"),
        ("{\"a\": 1}\n[2]\n", "line 2: expected a JSON object"),
        ("{\"a\": 1}\n{\"a\": }\n", "line 2"),
    ] {
        let error = column(file, "a").unwrap_err();
        assert!(error.contains(cause), "{file:?}: {error}");
    }
    assert!(
        column(b"a\n\xe9\n", "a")
            .unwrap_err()
            .contains("line 2 is not valid UTF-8")
    );
}
