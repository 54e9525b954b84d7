//! Every name that scripts, dashboards or a stored file rely on. Rust's names can change; these
//! cannot.

use kedge::report::Status;
use kedge_io::journal::OperatorState;
use kedge_model::{
    Action, Blocker, Cause, ComponentMark, Event, FindingKind, Impact, Layer, Mark, Object,
    SyncRecord,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// Each line of the file is read and written again, and must come out as it was.
#[track_caller]
fn assert_round_trip<T: Serialize + DeserializeOwned>(lines: &str) {
    for line in lines.lines() {
        let value: T = serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"));
        assert_eq!(json!(value), serde_json::from_str::<Value>(line).unwrap());
    }
}

#[track_caller]
fn assert_words<T: Serialize + DeserializeOwned + ToString>(words: &str) {
    for word in words.split_whitespace() {
        let value: T = serde_json::from_value(json!(word)).unwrap();
        assert_eq!(
            (json!(value), value.to_string()),
            (json!(word), word.to_owned())
        );
    }
}

#[test]
fn the_words_of_json_and_of_metric_labels() {
    assert_words::<Action>(
        "create update start configure bootstrap restore upgrade roll reboot replace remove prune snapshot defragment repair label separate migrate stop move defragment adopt release",
    );
    assert_words::<Blocker>(
        "progress turn supply health grace fight window approval person paused observing lease cluster",
    );
    assert_words::<FindingKind>(
        "unreadable refused halted failed fighting degraded overdue notice",
    );
    assert_words::<Impact>("safe disruptive destructive");
    assert_words::<Cause>("commit drift unknown");
    assert_words::<Layer>("proxmox talos components");
}

#[test]
fn the_fields_of_marks_the_journal_events_and_the_status() {
    assert_round_trip::<Mark>(include_str!("../data/pinned/marks.jsonl"));
    assert_round_trip::<ComponentMark>(include_str!("../data/pinned/component-marks.jsonl"));
    assert_round_trip::<SyncRecord>(include_str!("../data/pinned/records.jsonl"));
    assert_round_trip::<OperatorState>(include_str!("../data/pinned/steering.jsonl"));
    assert_round_trip::<Event>(include_str!("../data/pinned/events.jsonl"));
    assert_round_trip::<Status>(include_str!("../data/pinned/status.jsonl"));
}

/// The journal knows an object by its text.
#[test]
fn the_text_of_each_kind_of_object() {
    let name = || "a".to_owned();
    let objects = [
        (Object::Proxmox(name()), "proxmox a"),
        (Object::Cluster(name()), "cluster a"),
        (Object::Etcd, "etcd"),
        (Object::Kubernetes, "kubernetes"),
        (Object::Manifests, "bootstrap manifests"),
        (
            Object::Vm {
                node: name(),
                vmid: 100,
            },
            "vm a (100)",
        ),
        (Object::Node(name()), "node a"),
        (
            Object::HaResource {
                node: name(),
                vmid: 100,
            },
            "ha-resource vm:100 (a)",
        ),
        (Object::HaRule(name()), "ha-rule a"),
        (Object::Sdn, "sdn"),
        (Object::Pool(name()), "pool a"),
        (Object::CephPool(name()), "ceph-pool a"),
        (
            Object::Template {
                name: name(),
                vmid: 100,
            },
            "template a (100)",
        ),
        (
            Object::Iso {
                file: name(),
                host: "pve1".into(),
            },
            "iso a on pve1",
        ),
        (Object::Component(name()), "component a"),
    ];
    for (object, text) in objects {
        assert_eq!(object.to_string(), text);
    }
}

#[test]
fn the_metrics_and_their_labels() {
    let status: Status = serde_json::from_str(include_str!("../data/pinned/status.jsonl")).unwrap();
    let readings = kedge::report::metrics::Readings {
        is_git_reachable: true,
        is_journal_writable: true,
        events: [("drift".into(), 1)].into(),
        undelivered: [("webhook-1".into(), 1)].into(),
    };
    let text = kedge::report::metrics::text(&status, &readings)
        .replace(env!("CARGO_PKG_VERSION"), "VERSION");
    let rows: Vec<_> = text
        .lines()
        .filter(|line| !line.starts_with("# HELP"))
        .collect();
    insta::assert_snapshot!(rows.join("\n"));
}

#[test]
fn the_log_takes_the_lines_of_every_crate_and_of_no_library() {
    let lock = include_str!("../../Cargo.lock");
    let mut own = 0;
    for package in lock.split("[[package]]\nname = \"").skip(1) {
        let name = package.split('"').next().unwrap().replace('-', "_");
        let is_in_workspace = !package.contains("\nsource = ");
        assert_eq!(
            kedge::report::log::is_own(&format!("{name}::module")),
            is_in_workspace,
            "{name}"
        );
        own += usize::from(is_in_workspace);
    }
    assert!(own > 1);
}
