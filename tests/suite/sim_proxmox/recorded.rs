//! Replays what real Proxmox VE was asked, and expects its answers, down to their words.

use std::cell::RefCell;
use std::collections::BTreeMap;

use kedge_sim::{Fault, Pve, Settings};
use regex::Regex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::rig::{Answer, Form, Rig, pass};

const ROLE: &str = "/access/roles/Kedge";

#[derive(Deserialize)]
struct Row {
    method: String,
    path: String,
    params: BTreeMap<String, Value>,
    status: u16,
    reason: String,
    body: Value,
    /// How the task ended, if the recorder waited for it.
    task: Option<Value>,
    /// The privileges that sufficed. Without these or `token`, it was asked with kedge's role.
    needs: Option<Vec<String>>,
    token: Option<String>,
    #[serde(default)]
    note: String,
}

struct Replay {
    rig: Rig,
    rows: Vec<Row>,
    role: RefCell<String>,
    /// The simulator's digest, lock token, UPID or archive for each of the recording's.
    ours: BTreeMap<String, String>,
    /// What tells one run from another: sums, process ids, and places in upstream's source.
    noise: Regex,
    differences: Vec<String>,
}

/// What both sides must agree on of a successful read, beyond its being a list or an object.
fn facts(path: &str, data: &Value) -> Value {
    let pick = |keys: &str| -> Value {
        keys.split(' ')
            .map(|key| (key, data[key].clone()))
            .collect()
    };
    match path.rsplit('/').next().unwrap() {
        "config" => {
            let mut facts = pick(
                "lock name description tags memory cores onboot protection parent template startup",
            );
            facts["unused0"] = json!(data["unused0"].is_string());
            facts
        }
        "current" if path.contains("/qemu/") => {
            json!([pick("status qmpstatus lock name"), data["ha"]["managed"]])
        }
        "migrate" => json!([
            pick("running not_allowed_nodes"),
            data["local_disks"].as_array().map(Vec::len)
        ]),
        "current" => {
            let rows = data.as_array().into_iter().flatten();
            let states = rows.filter_map(|row| {
                Some((
                    row["id"].as_str()?,
                    row.get("armed-state").or(row.get("state"))?.clone(),
                ))
            });
            // The recordings' cluster had other resources too.
            states
                .filter(|(id, _)| *id == "fencing" || id.contains("vm:70") || id.contains("vm:85"))
                .collect()
        }
        "extractconfig" => json!(data.as_str().and_then(|text| text.lines().next())),
        "status" if path.contains("/tasks/") => pick("status exitstatus type id"),
        "kedge-lock" | "vm:820" => pick("description map comment state"),
        _ => json!([data.is_array(), data.is_object(), data.is_string()]),
    }
}

impl Replay {
    /// Three hosts of two CPUs each, as where the recordings were made.
    fn of(file: &str, pve: Pve) -> Self {
        let path = format!("{}/tests/data/proxmox/{file}", env!("CARGO_MANIFEST_DIR"));
        let text = std::fs::read_to_string(path).unwrap();
        let rig = Rig::with(Settings {
            hosts: 3,
            pve,
            ..Settings::default()
        });
        for host in ["pve1", "pve2", "pve3"] {
            rig.inject(Fault::SmallHost {
                host: host.into(),
                cpus: 2,
                memory_gib: 8,
            });
        }
        Self {
            rig,
            rows: text.lines().map(|line| serde_json::from_str(line).unwrap()).collect(),
            role: RefCell::default(),
ours: BTreeMap::new(),
            noise: Regex::new(r"[0-9a-f]{64}|\.tmp\.\d+| at /usr/share/perl5/\S+ line \d+\.|(Temporary failure|Name or service).*").unwrap(),
            differences: Vec::new(),
        }
    }

    /// Writes only a change, since some lines are played without quorum.
    fn set_role(&self, privileges: &[String]) {
        let privileges = privileges.join(",");
        if self.role.replace(privileges.clone()) != privileges {
            self.rig
                .sim
                .as_root("PUT", ROLE, &[("privs", &privileges)])
                .unwrap();
        }
    }

    async fn send(&self, row: &Row) -> Answer {
        let ours = |text: &str| self.ours.get(text).cloned().unwrap_or(text.to_owned());
        let value = |(key, value): (&String, &Value)| {
            let value = value.as_str().map_or(value.to_string(), ours);
            // The simulator's hosts reach only its own image server.
            match value.rsplit_once('/').filter(|_| key == "url") {
                Some((_, name)) if name.contains('.') => {
                    (key.clone(), self.rig.sim.cloud_image(name).0)
                }
                _ => (key.clone(), value),
            }
        };
        let form: Vec<_> = row.params.iter().map(value).collect();
        let form: Vec<_> = form
            .iter()
            .map(|(key, value)| (key.as_str(), value.as_str()))
            .collect();
        let path = Vec::from_iter(row.path.split('/').map(ours)).join("/");
        if row.status == 401 {
            let request = http::Request::get(format!("/api2/json{path}"));
            return self
                .rig
                .send(
                    request.header("authorization", "PVEAPIToken=kedge@pve!sim=wrong"),
                    "",
                )
                .await;
        }
        self.rig.call(&row.method, &path, &form).await
    }

    /// Lines count from 1.
    async fn play(&mut self, lines: std::ops::RangeInclusive<usize>) {
        let role: Vec<_> = self
            .rig
            .sim
            .privileges()
            .into_iter()
            // The recordings' role lacked it.
            .filter(|privilege| *privilege != "Mapping.Modify")
            .map(String::from)
            .collect();
        for line in lines {
            let row = &self.rows[line - 1];
            let real = &row.body["data"];
            if row.token.is_some() {
                self.set_role(&[&role[..], &["Mapping.Modify".to_owned()]].concat());
            } else {
                self.set_role(row.needs.as_ref().unwrap_or(&role));
            }
            let answer = self.send(row).await;
            let ours = &answer.body["data"];
            let mut expected = json!({"status": row.status, "reason": row.reason, "message": row.body["message"], "errors": row.body["errors"]});
            let reason = if answer.status == 200 {
                "OK"
            } else {
                &answer.reason
            };
            let mut got = json!({"status": answer.status, "reason": reason, "message": answer.body["message"], "errors": answer.body["errors"]});
            if let Some(task) = &row.task
                && ours.is_string()
            {
                expected["task"] = task["exitstatus"].clone();
                got["task"] = json!(self.rig.exit_status(ours.clone()).await);
            }
            if row.method == "GET" && row.status == 200 {
                expected["data"] = facts(&row.path, real);
                got["data"] = facts(&row.path, ours);
            } else if row.status == 200 {
                expected["data"] = json!([real.is_null(), real["blocking-resources"]]);
                got["data"] = json!([ours.is_null(), ours["blocking-resources"]]);
            }
            if row.needs.is_some() {
                self.set_role(&role);
            }
            expected.sort_all_objects();
            got.sort_all_objects();
            let words = |outcome: &Value| {
                self.noise
                    .replace_all(&serde_json::to_string_pretty(outcome).unwrap(), "")
                    .replace("\",\n", "\n")
                    .replace("\"\n", "\n")
            };
            if words(&expected) != words(&got) {
                let Row {
                    method, path, note, ..
                } = row;
                self.differences.push(format!(
                    "line {line}: {method} {path} {note}\n  real: {expected}\n  here: {got}"
                ));
            }
            for pointer in ["", "/digest", "/0/volid"] {
                if let (Some(Value::String(real)), Some(Value::String(ours))) =
                    (real.pointer(pointer), ours.pointer(pointer))
                {
                    self.ours.insert(real.clone(), ours.clone());
                }
            }
            // These are carried out after their reply, and the recorder waited.
            let is_late = ["/status/reboot", "/cluster/sdn"]
                .iter()
                .any(|end| row.path.ends_with(end))
                || row.path.starts_with("/cluster/ha/resources");
            if row.note.is_empty() && row.method != "GET" && is_late {
                pass(50).await;
            } else if real.is_string() && row.task.is_none() {
                pass(2).await;
            }
        }
    }

    /// Plays on to each line in turn, and lets so many seconds pass after it.
    async fn play_with_pauses(&mut self, first: usize, pauses: &[(usize, u64)]) {
        let mut next = first;
        for (last, seconds) in pauses {
            self.play(next..=*last).await;
            pass(*seconds).await;
            next = last + 1;
        }
    }

    async fn create(&self, host: &str, vmid: &str, more: Form<'_>) {
        let name = format!("v{vmid}");
        let form = [
            ("vmid", vmid),
            ("name", &name),
            ("memory", "64"),
            ("description", r#"kedge {"mark":1}"#),
            ("net0", "virtio,bridge=vmbr0"),
        ];
        let form = Vec::from_iter(BTreeMap::from_iter(form.iter().chain(more).copied()));
        self.rig
            .as_root("POST", &format!("/nodes/{host}/qemu"), &form)
            .await;
    }

    #[track_caller]
    fn assert_agrees(&self) {
        assert!(
            self.differences.is_empty(),
            "{}",
            self.differences.join("\n")
        );
    }
}

async fn replay_twin(file: &str, pve: Pve) {
    let mut replay = Replay::of(file, pve);
    assert_eq!(replay.rows.len(), 222);
    replay.play(1..=222).await;
    replay.assert_agrees();
}

#[tokio::test(start_paused = true)]
async fn the_simulator_answers_as_proxmox_9_did() {
    replay_twin("twin-9.jsonl", Pve::V9).await;
}

#[tokio::test(start_paused = true)]
async fn the_simulator_answers_as_proxmox_8_did() {
    replay_twin("twin-8.jsonl", Pve::V8).await;
}

#[tokio::test(start_paused = true)]
async fn migrations_moves_pauses_and_snapshots_go_as_recorded() {
    let mut replay = Replay::of("lifecycle.jsonl", Pve::V9);
    let pool = [("name", "nas"), ("add_storages", "1")];
    replay
        .rig
        .as_root("POST", "/nodes/pve1/ceph/pool", &pool)
        .await;
    replay.create("pve1", "831", &[("scsi0", "ceph:1")]).await;
    replay
        .create("pve1", "832", &[("scsi0", "local-lvm:1")])
        .await;
    replay
        .create(
            "pve1",
            "833",
            &[
                ("scsi0", "ceph:1"),
                ("tags", "one"),
                ("net0", "virtio,bridge=nobr"),
            ],
        )
        .await;
    replay
        .create("pve3", "834", &[("scsi0", "ceph:1"), ("start", "1")])
        .await;
    replay
        .play_with_pauses(1, &[(23, 20), (38, 20), (74, 0)])
        .await;
    replay.assert_agrees();
}

#[tokio::test(start_paused = true)]
async fn backups_and_restores_go_as_recorded() {
    let mut replay = Replay::of("lifecycle.jsonl", Pve::V9);
    replay
        .create("pve1", "841", &[("tags", "one"), ("onboot", "1")])
        .await;
    replay.play_with_pauses(75, &[(86, 20), (125, 0)]).await;
    let archive = replay.ours[replay.rows[125].params["archive"].as_str().unwrap()].clone();
    replay.rig.inject(Fault::RevokePrivilege {
        privilege: "SDN.Use".into(),
    });
    let restore = replay
        .rig
        .call(
            "POST",
            "/nodes/pve1/qemu",
            &[("vmid", "843"), ("archive", &archive)],
        )
        .await;
    assert!(
        replay
            .rig
            .exit_status(restore.data())
            .await
            .contains("SDN.Use")
    );
    replay.rig.inject(Fault::Clear);
    replay.play(126..=129).await;
    replay.assert_agrees();
    let identity = |vmid| ["smbios1", "net0"].map(|key| replay.rig.vm(vmid).config[key].clone());
    assert_eq!(identity(842), identity(841));
    assert!(
        identity(845)
            .iter()
            .zip(identity(841))
            .all(|(unique, original)| *unique != original)
    );
    assert_ne!(
        replay.rig.vm(842).config["vmgenid"],
        replay.rig.vm(841).config["vmgenid"]
    );
}

#[tokio::test(start_paused = true)]
async fn errors_migrations_and_disarming_of_ha_go_as_recorded() {
    let mut replay = Replay::of("lifecycle.jsonl", Pve::V9);
    let managed = [("ha-managed", "1"), ("start", "1")];
    replay.create("pve1", "851", &managed).await;
    replay.create("pve2", "852", &managed).await;
    replay
        .create("pve1", "853", &[("net0", "virtio,bridge=nobr")])
        .await;
    pass(60).await;
    replay
        .rig
        .add_rule("apart", "negative", "vm:851,vm:852")
        .await
        .data();
    let pauses = [
        (130, 60),
        (149, 22),
        (156, 20),
        (157, 30),
        (162, 10),
        (163, 10),
        (169, 20),
        (172, 10),
        (173, 20),
        (174, 30),
        (180, 0),
    ];
    replay.play_with_pauses(130, &pauses).await;
    replay.assert_agrees();
    assert!(replay.rig.vm(853).running && replay.rig.vm(851).host == "pve3");
}

#[tokio::test(start_paused = true)]
async fn digests_guard_writes_as_recorded_with_quorum_and_without() {
    let mut replay = Replay::of("lock.jsonl", Pve::V9);
    replay
        .create("pve1", "820", &[("name", "lease"), ("description", "free")])
        .await;
    replay.play(1..=41).await;
    let other = [("id", "other"), ("map", "node=pve1,id=1234:5678")];
    replay
        .rig
        .as_root("POST", "/cluster/mapping/usb", &other)
        .await;
    replay.create("pve1", "821", &[("ha-managed", "1")]).await;
    replay.play(42..=44).await;
    // In place of the races, of which only the first round was recorded.
    let last = ("description", "h2-199");
    replay
        .rig
        .as_root(
            "PUT",
            "/cluster/mapping/usb/kedge-lock",
            &[last, ("map", "node=pve1,id=0000:0000")],
        )
        .await;
    replay
        .rig
        .as_root(
            "PUT",
            "/cluster/ha/resources/vm:820",
            &[("comment", last.1)],
        )
        .await;
    replay
        .rig
        .as_root("PUT", "/nodes/pve1/qemu/820/config", &[last])
        .await;
    replay.play(51..=53).await;
    replay.rig.inject(Fault::QuorumLost);
    replay.play(54..=63).await;
    replay.rig.inject(Fault::QuorumBack);
    replay.play(64..=69).await;
    replay.assert_agrees();
}
