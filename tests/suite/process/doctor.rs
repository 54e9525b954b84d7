//! `kedge doctor` over real TLS, and with the daemon's own way to Git.

use serde_json::Value;

use super::Site;
use crate::support::programs::Run;

fn errors(ran: crate::support::programs::Ran) -> Vec<String> {
    let report: Value = serde_json::from_str(&ran.stdout).unwrap();
    let checks = report["checks"].as_array().unwrap().iter();
    let errors = Vec::from_iter(
        checks
            .filter(|it| it["verdict"] == "error")
            .map(|it| format!("{} {}", it["subject"], it["message"])),
    );
    assert_eq!(
        (ran.code, &report["healthy"]),
        (
            Some(i32::from(!errors.is_empty())),
            &errors.is_empty().into()
        )
    );
    errors
}

#[test]
fn each_endpoint_is_held_to_its_fingerprint() {
    let site = Site::of(1);
    let trusted = site.sim().proxmox_fingerprints()[..3].join(", ");
    site.change(
        "kedge.yaml",
        "ca: proxmox-ca.pem",
        &format!("fingerprints: [{trusted}]"),
    );
    let [error] = &errors(site.kedge("doctor --json").run())[..] else {
        panic!("not one error")
    };
    assert!(
        error.contains(".0.4:8006") && error.contains("cannot trust"),
        "{error}"
    );
    assert_eq!(site.writes(), 0);
}

#[test]
fn on_a_bastion_it_checks_the_site_that_the_daemon_would_fetch() {
    let site = Site::of(1);
    std::fs::remove_file(site.path("kedge.yaml")).unwrap();
    assert_eq!(errors(site.control("doctor --json").run()), [""; 0]);
    assert!(errors(site.kedge("doctor --json").run())[0].contains("no kedge.yaml"));
    site.reconfigure("branch: main", "branch: gone");
    assert!(errors(site.control("doctor --json").run())[0].starts_with("\"Git\""));
}
