//! User data, judged by bsdtar, Debian's cloud-init, kubeadm and nft.

use std::path::Path;

use kedge_sim::Pve;
use tempfile::TempDir;

use super::container::{as_root, tools};
use super::renovate;
use crate::scenario::examples::converged_with_isos;
use crate::scenario::user_data::with_data;
use crate::support::programs::{Ran, Run, program};
use crate::support::secrets::input;

const BOOT: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/tests/suite/interop/boot-cloud-init"
);
const KEY: &str =
    "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIP47jvX06lPMudNPQ0tM3+D0zJCqSC3ywWxV8+l6ePy6 ops";

fn boot(home: &Path, mac: &str, isos: &[&str], script: &str) -> Ran {
    let mut command = as_root(home);
    command.args([
        "unshare",
        "--mount",
        "--net",
        "--uts",
        "env",
        &format!("MAC={mac}"),
        BOOT,
    ]);
    let ran = command.arg(tools()).args(isos).stdin(input(script)).run();
    assert_eq!(ran.code, Some(0), "{ran:?}");
    ran
}

#[tokio::test(start_paused = true)]
#[ignore = "interop"]
async fn cloud_init_runs_the_data_once_follows_a_new_address_and_keeps_both_without_an_iso() {
    let data = "#cloud-config
packages: [qemu-guest-agent]
write_files:
  - &file {path: /etc/token, permissions: 0600, content: '${kedge:secret:token}'}
  - <<: *file
    path: /etc/binary
    content: !!binary |
      /wA=
bootcmd: [echo boot >> /log]
runcmd:
  - echo once ${kedge:vm.name} >> /log
";
    let mut lab = with_data(
        Pve::V9,
        data,
        &format!("agent: true, user: ops, sshKeys: [{KEY}], domain: lab.example"),
    );
    lab.set_token("a\"\nb: é");
    let (isos, home) = (lab.collect_isos(), TempDir::new().unwrap());
    for (name, address) in [("first.iso", "192.0.2.11"), ("second.iso", "192.0.2.12")] {
        lab.change("kedge.yaml", "192.0.2.11", address);
        lab.converge().await;
        let iso = std::mem::take(&mut *isos.lock().unwrap())
            .pop_first()
            .unwrap()
            .1;
        std::fs::write(home.path().join(name), iso).unwrap();
    }
    let listed = program("bsdtar", home.path())
        .args(["-tf", "first.iso"])
        .succeed();
    let mut names = Vec::from_iter(listed.lines().map(|name| name.trim_start_matches("./")));
    names.sort();
    assert_eq!(
        names,
        [
            ".",
            "meta-data",
            "network-config",
            "user-data",
            "vendor-data"
        ]
    );

    let nic = lab.named("app").1.config["net0"].clone();
    let script = "cat /log /etc/hostname /etc/token; echo; stat -c %a /etc/binary; base64 /etc/binary; cat /home/ops/.ssh/authorized_keys";
    let ran = boot(
        home.path(),
        nic.split(['=', ',']).nth(1).unwrap(),
        &["first.iso", "second.iso", "none"],
        script,
    );
    assert_eq!(
        ran.stdout,
        format!("cloud-init stays off\nboot\nonce app\nboot\napp\na\"\nb: é\n600\n/wA=\n{KEY}\n"),
        "{ran:?}"
    );
    let [first, second, third] = [1, 2, 3]
        .map(|it| std::fs::read_to_string(home.path().join(format!("boot-{it}"))).unwrap());
    for text in [
        "192.0.2.11/24",
        "192.0.2.53",
        "lab.example",
        "set-name: eth0",
        "ssh-ed25519",
    ] {
        assert!(first.contains(text), "{first}");
    }
    assert_eq!(
        [&second, &third],
        [&first.replace("192.0.2.11", "192.0.2.12"); 2]
    );
}

#[tokio::test(start_paused = true)]
#[ignore = "interop"]
async fn the_examples_data_passes_cloud_init_kubeadm_and_nft() {
    let home = TempDir::new().unwrap();
    let (mut script, mut kubeadm_configs) = (String::new(), 0);
    for example in ["kubeadm", "platform"] {
        for (volume, iso) in converged_with_isos(example).await.1 {
            let name = volume.rsplit('/').next().unwrap();
            let mut unpack = program("bsdtar", home.path());
            let data = unpack
                .args(["-xOf", "-", "user-data"])
                .stdin(input(iso))
                .succeed();
            std::fs::write(home.path().join(name), &data).unwrap();
            script += &format!("cloud-init schema --config-file /mnt/{name}\n");
            let data = kedge_base::yaml::documents(&data).unwrap()[0].expose_json();
            for file in data["write_files"].as_array().unwrap() {
                let content = file["content"].as_str().unwrap();
                if file["path"] == "/etc/nftables.conf" {
                    script += &format!(
                        "nft --check --file - <<'END'\n{content}END\necho rules checked\n"
                    );
                } else if file["path"] == "/etc/kubeadm/config.yaml" {
                    // kubeadm advertises no loopback address.
                    let content = content.replace("127.1.1.", "192.0.2.");
                    // It also wants the file that a worker is given to be there.
                    let content = content.replace("/etc/kubeadm/discovery.yaml", "kubeadm.yaml");
                    std::fs::write(home.path().join("kubeadm.yaml"), content).unwrap();
                    let mut validate = program("kubeadm", home.path());
                    validate
                        .args(["config", "validate", "--config", "kubeadm.yaml"])
                        .succeed();
                    kubeadm_configs += 1;
                }
            }
        }
    }
    let said = boot(home.path(), "02:00:00:00:00:01", &[], &script).stdout;
    let counts = ["Valid cloud-config", "rules checked"].map(|it| said.matches(it).count());
    assert_eq!((counts, kubeadm_configs), ([5, 1], 3), "{said}");
}

#[test]
#[ignore = "interop"]
fn renovate_sees_the_kubeadm_example_s_version() {
    let home = renovate::repository("kubeadm", "");
    let found = renovate::package_files(home.path(), "extract");
    assert_eq!(found[0]["deps"][0]["currentValue"], "1.34.3", "{found}");
}
