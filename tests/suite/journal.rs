//! The journal's bounds and format.

use std::time::Duration;

use kedge_base::Time;
use kedge_io::journal::{Bounds, DiskJournal, Journal};
use kedge_model::{Event, EventKind};

use crate::process::eventually;

const DAY: Duration = Duration::from_secs(86_400);

fn event(time: Time, number: usize) -> Event {
    Event {
        time,
        scope: None,
        commit: None,
        object: None,
        what: EventKind::Commit {
            summary: format!("{number:0200}"),
        },
    }
}

#[test]
fn the_oldest_events_go_by_age_and_by_size() {
    let dir = tempfile::tempdir().unwrap();
    let start = Time::UNIX_EPOCH;
    let bounds = Bounds {
        age: DAY * 10,
        bytes: 1 << 20,
    };
    let journal = DiskJournal::open(dir.path(), bounds).unwrap();
    for day in 0..30 {
        journal.append(&event(start + DAY * day, day as usize));
    }
    let now = start + DAY * 30;
    assert_eq!(journal.maintain(now), []);
    assert_eq!(
        Vec::from_iter(
            journal
                .events()
                .map(|event| (event.time - start).num_days())
        ),
        Vec::from_iter((20..30).rev())
    );

    for number in 0..5000 {
        journal.append(&event(now, number));
    }
    journal.set_bounds(bounds);
    journal.maintain(now);
    let each = serde_json::to_vec(&event(now, 0)).unwrap().len();
    assert_eq!(
        (journal.events().count(), journal.events().next()),
        ((1 << 20) / each, Some(event(now, 4999)))
    );
}

#[test]
fn a_later_format_is_refused_and_left_as_it_is() {
    let dir = tempfile::tempdir().unwrap();
    let db = sled::open(dir.path().join("journal")).unwrap();
    db.insert("format", "2").and_then(|_| db.flush()).unwrap();
    drop(db);
    let refusal = || {
        DiskJournal::open(dir.path(), Bounds::default())
            .err()
            .unwrap()
            .message
    };
    // sled's own threads let go of its lock a moment later.
    eventually("the refusal", || {
        refusal() == "a later kedge wrote this journal"
    });
    assert!(!dir.path().join("journal.damaged").exists());
}
