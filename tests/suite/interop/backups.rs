//! Snapshots and restores with real etcd, kube-apiserver, talosctl, age and a real S3 server.

use std::process::Command;

use kedge_sim::{GuestFault, Kube, Settings};
use serde_json::Value;

use super::garage;
use crate::process::{CLUSTER, Site, eventually};
use crate::support::programs::{Run, program};

const MANUAL: &str = include_str!("../../../docs/backups.md");

fn with_real_kubernetes() -> Site {
    let settings = Settings {
        kube: Kube::Real,
        ..Settings::default()
    };
    Site::with(settings, 4)
}

fn shell(site: &Site, script: &str) -> Command {
    let mut command = program("bash", site.home());
    command.args(["-euo", "pipefail", "-c", script]);
    command
}

fn snapshots(site: &Site, verb: &str) -> Value {
    let line = format!("snapshot {verb} demo --json");
    serde_json::from_str(&site.kedge(&line).succeed()).unwrap()
}

fn delete_vms(site: &Site) {
    let sim = site.sim();
    let nodes = sim.inspect().vms.into_iter().filter(|(_, vm)| vm.running);
    for (vmid, vm) in nodes {
        let path = format!("/nodes/{}/qemu/{vmid}", vm.host);
        let stop = format!("{path}/status/stop");
        sim.as_root("DELETE", &format!("/cluster/ha/resources/vm:{vmid}"), &[])
            .unwrap();
        sim.as_root("POST", &stop, &[]).unwrap();
        eventually("its end", || {
            let _ = sim.as_root("DELETE", &path, &[("purge", "1")]);
            !sim.inspect().vms.contains_key(&vmid)
        });
    }
}

#[test]
#[ignore = "interop"]
fn git_the_key_and_s3_bring_a_lost_site_back() {
    let site = with_real_kubernetes();
    let _garage = garage::start(&site);
    let site = site.built();
    site.save_credentials();
    site.real("kubectl create secret generic precious --from-literal=a=b")
        .succeed();
    let read = "kubectl get secret precious -o jsonpath={.metadata.uid},{.data.a}";
    let before = site.real(read).succeed();
    assert!(snapshots(&site, "take")["snapshots"][0]["s3"].is_string());

    delete_vms(&site);
    std::fs::remove_dir_all(site.home().join(".local")).unwrap();
    let refused = site.kedge("apply --yes").run();
    assert!(
        refused.code == Some(1) && refused.stderr.contains("kedge restore demo"),
        "{refused:?}"
    );
    let verified = snapshots(&site, "verify")["verified"][0].take();
    assert!(
        verified["copy"]
            .as_str()
            .unwrap()
            .starts_with("s3://backups/home/demo/")
    );
    assert_eq!(verified["contents"]["objects"]["nodes"], 4);

    site.kedge("restore demo --yes").succeed();
    site.kedge("plan").succeed();
    assert_eq!(site.real(read).succeed(), before);
    site.real("kubectl wait nodes --all --for condition=Ready")
        .succeed();
    assert_eq!(
        site.real("kubectl get nodes -o name")
            .succeed()
            .lines()
            .count(),
        4
    );
}

#[test]
#[ignore = "interop"]
fn real_programs_take_open_and_restore_snapshots_and_mind_lesser_rights() {
    let site = with_real_kubernetes().built();
    site.save_credentials();
    let stored = snapshots(&site, "take")["snapshots"][0]["files"][0].take();
    let line = MANUAL
        .lines()
        .find(|line| line.starts_with("age -d"))
        .unwrap();
    let line = line.replace("/etc/kedge/age.key", "age.key");
    shell(&site, &line.replace("FILE", stored.as_str().unwrap())).succeed();
    site.real("etcdctl snapshot restore etcd.db --data-dir restored")
        .succeed();
    assert!(site.home().join("restored/member/snap/db").exists());

    site.real("kubectl create clusterrolebinding lookers --clusterrole view --group lookers")
        .succeed();
    site.real("kubectl create clusterrole listing --verb list --resource pods")
        .succeed();
    site.real("kubectl create clusterrolebinding listing --clusterrole listing --group lookers")
        .succeed();
    for line in [
        "kubeconfig demo --user colleague --group lookers",
        "talosconfig demo --role os:etcd:backup",
    ] {
        let kind = line.split(' ').next().unwrap();
        site.write(&format!("../{kind}"), &site.kedge(line).succeed());
    }
    eventually("the grant", || {
        site.real("kubectl get pods").run().code == Some(0)
    });
    for line in ["kubectl get secrets", "kubectl delete node demo-w1"] {
        let said = site.real(line).run().stderr;
        assert!(
            said.contains("Forbidden") && said.contains("colleague"),
            "{said}"
        );
    }
    site.real("talosctl etcd snapshot theirs.db").succeed();
    assert!(
        site.real("talosctl reboot --wait=false")
            .run()
            .stderr
            .contains("not authorized")
    );
    let verdict = site
        .kedge("snapshot verify demo --snapshot theirs.db")
        .succeed();
    assert!(
        verdict.contains("is whole") && verdict.contains("4 nodes"),
        "{verdict}"
    );
}

#[test]
#[ignore = "interop"]
fn a_real_server_takes_parts_and_prunes_and_its_refusals_are_named() {
    let site = Site::of(1);
    let _garage = garage::start(&site);
    site.change(CLUSTER, "keep: 2", "keep: 1\n    schedule: '* * * * *'");
    site.commit();
    let daemon = site.daemon_in_sync();
    let in_s3 = || {
        std::thread::sleep(std::time::Duration::from_secs(1));
        let listed = snapshots(&site, "list")["snapshots"].take();
        let entries = listed.as_array().unwrap().iter();
        Vec::from_iter(entries.filter_map(|it| it["s3"].as_str().map(String::from)))
    };
    eventually("a copy", || !in_s3().is_empty());
    let first = in_s3().pop().unwrap();
    eventually("its pruning", || !in_s3().contains(&first));
    assert!(!daemon.log().contains(garage::KEY));
    drop(daemon);

    site.sim()
        .inject(GuestFault::SnapshotsGrow { mib: 20 })
        .unwrap();
    assert!(snapshots(&site, "take")["snapshots"][0]["bytes"].as_u64() > Some(20 << 20));
    assert_eq!(
        snapshots(&site, "verify")["verified"]
            .as_array()
            .unwrap()
            .len(),
        2
    );

    for (right, wrong, cause) in [
        ("ca: s3-ca.pem", "ca: proxmox-ca.pem", "certificate"),
        ("region: garage", "region: other", "`region`"),
        ("bucket: backups", "bucket: other", "NoSuchBucket"),
        ("{secret: s3.key}", "{secret: proxmox.token}", "403"),
    ] {
        site.change(CLUSTER, right, wrong);
        let ran = site.kedge("snapshot list demo").run();
        assert!(ran.code == Some(1) && ran.stderr.contains(cause), "{ran:?}");
        site.change(CLUSTER, wrong, right);
    }
}

#[test]
#[ignore = "interop"]
fn a_full_disk_is_named_and_costs_no_older_snapshot() {
    let site = Site::of(1).built();
    site.sim()
        .inject(GuestFault::SnapshotsGrow { mib: 3 })
        .unwrap();
    let script = r#"
        mkdir small && mount -t tmpfs -o size=8m tmpfs small
        snapshot() { "$0" -C site snapshot "$1" demo --state-dir small; }
        snapshot take && snapshot take && ! snapshot take && snapshot verify
        ls -A small/snapshots/demo | wc -l"#;
    let mut command = program("unshare", site.home());
    command.args([
        "--map-root-user",
        "--mount",
        "bash",
        "-ec",
        script,
        env!("CARGO_BIN_EXE_kedge"),
    ]);
    let ran = command.env("SOPS_AGE_KEY_FILE", "age.key").run();
    assert!(ran.stderr.contains("No space left on device"), "{ran:?}");
    assert!(
        ran.stdout.contains("is whole") && ran.stdout.ends_with("\n2\n"),
        "{ran:?}"
    );
}
