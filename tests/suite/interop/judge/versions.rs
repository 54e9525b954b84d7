//! Which versions go together.

use kedge_machineconfig::compatibility::{NEWEST_KNOWN, OLDEST_KNOWN, etcd_of, supports};
use kedge_model::{Minor, Version};
use serde_json::json;

use super::{Judge, MINORS, NEWEST};

#[test]
#[ignore = "interop"]
fn each_talos_supports_the_kubernetes_that_it_says() {
    for newest in MINORS {
        let mut judge = Judge::of(newest);
        for talos in (OLDEST_KNOWN.minor..=newest).map(Minor::v1) {
            for kubernetes in (24..=42).map(Minor::v1) {
                for patch in [0, 15] {
                    let pair = json!({"talos": format!("{talos}.0"), "kubernetes": format!("{kubernetes}.{patch}")});
                    let theirs = judge.ask("supports", pair.clone()).unwrap();
                    assert_eq!(supports(talos, kubernetes), Some(theirs), "{pair}");
                }
            }
        }
    }
}

#[test]
#[ignore = "interop"]
fn each_talos_runs_the_etcd_that_kedge_expects() {
    for talos in MINORS {
        let etcd: Version = Judge::of(talos).ask("etcd", json!({})).unwrap();
        assert_eq!(etcd_of(Minor::v1(talos)), etcd.minor(), "1.{talos}");
    }
}

/// kedge upgrades by one minor at a time, and a revert goes back by one.
#[test]
#[ignore = "interop"]
fn the_installer_accepts_a_step_of_one_minor_either_way() {
    assert_eq!(
        NEWEST_KNOWN,
        Minor::v1(NEWEST),
        "the newest release has no judge"
    );
    let mut judge = Judge::of(NEWEST);
    let mut accepts = |from: u64, to: u64| -> bool {
        let step = json!({"from": format!("v1.{from}.0"), "to": format!("v1.{to}.1")});
        judge.ask("upgrades", step).unwrap()
    };
    for old in OLDEST_KNOWN.minor..NEWEST {
        assert!(accepts(old, old + 1) && accepts(old + 1, old), "1.{old}");
    }
    assert!(!accepts(11, 14));
}
