//! What format 1 stores must open whole in every later release, so `tests/data/stored-1` never
//! changes.

use kedge_io::journal::{DiskJournal, Journal};
use kedge_model::{ComponentMark, Mark, Notes, Owner, PlainMark, ReleaseMark, Scope, derived_vmid};
use serde_json::{Value, json};

fn parsed(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

#[test]
fn marks_open_whole_among_a_persons_notes() {
    let files = [
        include_str!("../data/stored-1/marks.txt"),
        include_str!("../data/stored-1/dhcp-and-metal-marks.txt"),
        include_str!("../data/stored-1/adopted-marks.txt"),
    ];
    for line in files.into_iter().flat_map(str::lines) {
        let mark: Mark = Notes(format!("Rack 4\r\n\r\n{line}\r\nAsk before moving"))
            .mark()
            .expect(line);
        assert_eq!(json!(mark), parsed(&line["kedge ".len()..]));
    }
}

#[test]
fn an_adopted_ha_entry_keeps_its_owner_and_a_persons_comment() {
    let notes =
        Notes(r#"kedge {"format":1,"site":"home","cluster":"demo","comment":"Quorum"}"#.into());
    assert_eq!(
        (notes.mark(), notes.words_inside().0),
        (Some(Owner::new("home", Some("demo"))), "Quorum".into())
    );
}

#[test]
fn marks_of_plain_vms_open_whole_and_a_derived_id_stays() {
    for line in include_str!("../data/stored-1/plain-marks.txt").lines() {
        let mark: PlainMark = Notes(line.into()).mark().expect(line);
        assert_eq!(json!(mark), parsed(&line["kedge ".len()..]));
    }
    assert_eq!(derived_vmid(["home", "vm", "router"]), 788_125_133);
}

#[test]
fn marks_of_components_open_whole() {
    for line in include_str!("../data/stored-1/component-marks.jsonl").lines() {
        assert_eq!(
            json!(serde_json::from_str::<ComponentMark>(line).unwrap()),
            parsed(line)
        );
    }
    let labels = [
        ("kedge/site", "home"),
        ("kedge/revision", "7"),
        ("kedge/inputs", "5f0c"),
        ("kedge/content", "none"),
    ];
    let mark =
        ReleaseMark::from_labels(&labels.map(|(key, value)| (key.into(), value.into())).into());
    assert_eq!(
        mark,
        Some(ReleaseMark {
            site: "home".into(),
            revision: 7,
            inputs: "5f0c".into(),
            content: None
        })
    );
}

#[test]
fn a_journal_opens_whole() {
    let (keys, events) = (
        parsed(include_str!("../data/stored-1/keys.json")),
        include_str!("../data/stored-1/events.jsonl"),
    );
    let dir = tempfile::tempdir().unwrap();
    let db = sled::open(dir.path().join("journal")).unwrap();
    for (key, value) in keys.as_object().unwrap() {
        db.insert(key, value.to_string().as_str()).unwrap();
    }
    for (id, line) in (1u64..).zip(events.lines()) {
        db.open_tree("events")
            .unwrap()
            .insert(id.to_be_bytes(), line)
            .unwrap();
    }
    db.flush().unwrap();
    drop(db);

    // sled's own threads let go of its lock a moment later.
    crate::process::eventually("an open journal", || {
        let Ok(journal) = DiskJournal::open_for_reading(dir.path()) else {
            return false;
        };
        let journal: &dyn Journal = &journal;
        assert_eq!(json!(journal.operator_state()), keys["steering"]);
        assert_eq!(
            json!(journal.record(&Scope::Cluster("demo".into()))),
            keys["cluster/demo"]
        );
        assert_eq!(
            json!(Vec::from_iter(journal.events())),
            Value::from_iter(events.lines().rev().map(parsed))
        );
        true
    });
}
