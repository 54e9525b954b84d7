//! `kedge sim up`, `stats` and `fault`.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use super::sockets::https_get;
use crate::support::programs::{Run, kedge};

struct Running(Child);

impl Running {
    fn start(home: &Path, arguments: &[&str]) -> Self {
        let mut running = Self(
            kedge(home)
                .args(["sim", "up"])
                .args(arguments)
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        );
        let mut line = String::new();
        BufReader::new(running.0.stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        assert_eq!(line, "ready\n");
        running
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[tokio::test]
async fn a_running_simulator_counts_calls_and_takes_faults() {
    let home = tempfile::tempdir().unwrap();
    let home = home.path();
    let _running = Running::start(home, &["lab", "--pve", "8"]);
    let access: Value =
        serde_json::from_slice(&std::fs::read(home.join("lab/sim.json")).unwrap()).unwrap();
    let text = |key: &str| access[key].as_str().unwrap();
    let (address, ca) = (
        text("url")["https://".len()..].parse().unwrap(),
        std::fs::read_to_string(text("ca")).unwrap(),
    );
    assert!(
        https_get(address, &ca, text("token"), "/version")
            .await
            .contains(r#""release":"8.4""#)
    );

    let sim = |line: &str| kedge(home).arg("sim").args(line.split(' ')).run();
    for fault in [
        "hide-vm 9100",
        "fail-tasks qmclone 2",
        "upgrade-reverts demo-cp1",
    ] {
        assert_eq!(sim(&format!("fault lab {fault}")).code, Some(0));
    }
    assert!(
        https_get(address, &ca, text("token"), "/nodes/pve1/qemu")
            .await
            .ends_with(r#"{"data":[]}"#)
    );
    let idle = json!({"reads": 0, "writes": 0});
    assert_eq!(
        serde_json::from_str::<Value>(&sim("stats lab").stdout).unwrap(),
        json!({"proxmox": {"reads": 2, "writes": 0}, "lease": idle, "talos": idle, "kubernetes": idle, "reboots": {}, "violations": []})
    );

    for (line, complaint) in [
        ("fault lab host-down pve7", "there is no host \"pve7\""),
        ("up lab", "is there already"),
        ("up other --hosts 0", "--hosts"),
        ("stats other", "no simulator answers in other"),
    ] {
        let ran = sim(line);
        assert!(
            ran.code == Some(1) && ran.stderr.contains(complaint),
            "{ran:?}"
        );
    }
    assert_eq!(sim("stats lab").code, Some(0));
}
