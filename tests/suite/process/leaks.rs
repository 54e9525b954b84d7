//! No secret reaches an output or a state directory, at trace level and when things fail.

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use kedge_sim::{Fault, TaskKind};
use serde_json::Value;

use super::site::{CLUSTER, Site, eventually};
use crate::support::programs::Run;

const PATCH: &str = "machine:\n  env:\n    PROXY_LOGIN: user:${kedge:secret:planted}@proxy\n";
const MARKERS: [&str; 3] = [
    "marker-first-Qx81LmPz4",
    "marker-second-Vd07HtRw9",
    "marker-token-Jc53NbYs2",
];

/// The text, and the part of its base64 that is the same at each of the three offsets in a longer
/// text.
pub fn forms(secret: &str) -> Vec<String> {
    let whole_groups =
        |skipped| &secret.as_bytes()[skipped..skipped + (secret.len() - skipped) / 3 * 3];
    (0..3)
        .map(|skipped| STANDARD_NO_PAD.encode(whole_groups(skipped)))
        .chain([secret.to_owned()])
        .collect()
}

fn bundle_secrets(site: &Site) -> Vec<String> {
    let bundle: Value = serde_json::from_str(
        &site
            .kedge("secret show --json secrets/demo.sops.yaml")
            .succeed(),
    )
    .unwrap();
    let tokens = [&bundle["cluster"]["secret"], &bundle["trustdinfo"]["token"]];
    let keys = bundle["certs"]
        .as_object()
        .unwrap()
        .values()
        .map(|pair| &pair["key"]);
    let mut secrets: Vec<_> = (tokens
        .into_iter()
        .chain(bundle["secrets"].as_object().unwrap().values()))
    .chain(keys.clone())
    .map(|secret| secret.as_str().unwrap().to_owned())
    .collect();
    for key in keys {
        let pem = STANDARD_NO_PAD
            .decode(key.as_str().unwrap().trim_end_matches('='))
            .unwrap();
        secrets.push(
            String::from_utf8(pem)
                .unwrap()
                .lines()
                .nth(1)
                .unwrap()
                .to_owned(),
        );
    }
    secrets
}

/// Each with its text.
pub fn files_under(dir: &Path) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for path in std::fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if path.is_dir() {
            found.extend(files_under(&path));
        } else if path.is_file() {
            found.push((
                path.display().to_string(),
                String::from_utf8_lossy(&std::fs::read(&path).unwrap()).into(),
            ));
        }
    }
    found.sort();
    found
}

#[test]
fn planted_secrets_show_nowhere() {
    let site = Site::of(2);
    let key = std::fs::read_to_string(site.home().join("age.key")).unwrap();
    let token = site.sim().token().rsplit('=').next().unwrap().to_owned();
    let mut secrets = bundle_secrets(&site);
    secrets.extend(MARKERS.map(str::to_owned));
    secrets.extend([
        token,
        key.lines()
            .find(|line| line.starts_with("AGE-"))
            .unwrap()
            .to_owned(),
    ]);

    let mut outputs = Vec::new();
    let mut run = |line: &str, code: i32| {
        for line in [line.to_owned(), format!("{line} --json")] {
            let ran = site.kedge(&line).run();
            assert_eq!(ran.code, Some(code), "{line}: {ran:?}");
            outputs.push((line, ran.stdout + &ran.stderr));
        }
    };
    site.set_secret("planted", MARKERS[0]);
    site.write("talos/own.yaml", PATCH);
    site.change(
        CLUSTER,
        "[talos/resolver.yaml]",
        "[talos/resolver.yaml, talos/own.yaml]",
    );
    site.change(CLUSTER, "policy:\n", "policy:\n  allowDowntime: true\n");
    run("validate", 0);
    run("render demo-cp1", 0);
    run("plan", 2);
    site.sim()
        .inject(Fault::FailTasks {
            kind: TaskKind::Clone,
            count: 1,
        })
        .unwrap();
    site.sim().inject(Fault::LoseReplies { count: 2 }).unwrap();
    run("apply --yes", 0);
    assert!(
        site.kedge("render demo-cp1 --show-secrets")
            .succeed()
            .contains(MARKERS[0]),
        "nothing was planted"
    );

    // The old value is now only on the nodes, where nothing marks it as a secret.
    site.set_secret("planted", MARKERS[1]);
    run("plan", 2);
    for spoilt in [
        "machine:\n  type: ${kedge:secret:planted}\n",
        "machine:\n  install: ${kedge:secret:planted}\n",
    ] {
        site.write("talos/own.yaml", spoilt);
        run("validate", 1);
        run("apply --yes", 1);
    }
    site.write("talos/own.yaml", "{}\n");
    run("plan", 2);
    site.write("talos/own.yaml", PATCH);
    for spoilt in [
        MARKERS[2].to_owned(),
        format!("kedge@pve!kedge={}", MARKERS[2]),
    ] {
        site.set_secret("proxmox.token", &spoilt);
        run("apply --yes", 1);
    }
    site.set_secret("proxmox.token", &site.sim().token());

    site.write("talos/version", "v1.14.4\n");
    let (commit, daemon) = (site.commit(), site.daemon());
    site.await_sync(&commit);
    site.sim()
        .inject(Fault::ApiUnreachable { host: None })
        .unwrap();
    eventually("an error", || !daemon.lines("level", "ERROR").is_empty());
    run("status --config config.yaml", 0);
    run("history --config config.yaml", 0);
    outputs.extend(["/", "/metrics"].map(|path| (path.to_owned(), daemon.get(path).1)));
    outputs.push(("the log".into(), daemon.log()));
    daemon.stop();

    outputs.extend(
        ["state", ".local/state"]
            .iter()
            .flat_map(|dir| files_under(&site.home().join(dir))),
    );
    assert!(
        outputs
            .iter()
            .any(|(place, _)| place.contains("snapshots/")),
        "no snapshot was searched"
    );
    for form in secrets.iter().flat_map(|secret| forms(secret)) {
        for (place, text) in outputs.iter() {
            assert!(!text.contains(&form), "{form} is in {place}");
        }
    }
}
