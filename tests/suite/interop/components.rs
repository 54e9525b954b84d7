//! A component's life, with real helm and a real API server.

mod consent;
mod crds;
mod secrets;
mod takeover;

use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use kedge_sim::{Fault, Kube, Settings};
use serde_json::{Value, json};

use crate::process::{CLUSTER, Daemon, Site, eventually, files_under, forms};
use crate::support::programs::Run;

const COMPONENT: &str = "k8s/hello/component.yaml";
const VALUES: &str = "k8s/hello/values.yaml";
const SECRET: &str = "marker-value-Hw62KdRm8";

/// kedge's helm is the program of this name, behind a script that notes each argument list.
pub fn site_with(helm: &str) -> Site {
    site_of(2, helm)
}

fn site_of(nodes: u8, helm: &str) -> Site {
    let site = Site::with(
        Settings {
            kube: Kube::Real,
            ..Settings::default()
        },
        nodes,
    );
    let (script, real) = (site.bin().join("helm"), which::which(helm).unwrap());
    std::fs::create_dir(site.bin()).unwrap();
    let text = format!(
        "#!/bin/sh\necho \"$@\" >>{}/runs\nexec {} \"$@\"\n",
        site.bin().display(),
        real.display()
    );
    std::fs::write(&script, text).unwrap();
    std::fs::set_permissions(script, PermissionsExt::from_mode(0o755)).unwrap();
    site.save_credentials();
    site
}

pub fn helm_runs(site: &Site) -> String {
    std::fs::read_to_string(site.bin().join("runs")).unwrap()
}

/// Each release by real helm's word, as `chart revision status`.
pub fn releases(site: &Site) -> Vec<String> {
    let listed: Vec<Value> =
        serde_json::from_str(&site.real("helm list -A -o json").succeed()).unwrap();
    let line = |release: &Value| {
        ["chart", "revision", "status"]
            .map(|key| release[key].as_str().unwrap())
            .join(" ")
    };
    listed.iter().map(line).collect()
}

/// Null if there is none.
fn get(site: &Site, object: &str) -> Value {
    serde_json::from_str(
        &site
            .real(&format!("kubectl -n hello get {object} -o json"))
            .run()
            .stdout,
    )
    .unwrap_or_default()
}

fn push(site: &Site) {
    site.await_sync(&site.commit());
}

fn await_correction(site: &Site, daemon: &Daemon, edit: &str, field: &str) {
    let corrections = daemon.lines("event", "corrected").len();
    site.real(edit).succeed();
    eventually(edit, || {
        daemon.lines("event", "corrected").len() > corrections && site.status()["inSync"] == true
    });
    assert!(
        daemon
            .lines("field", field)
            .iter()
            .any(|line| line["event"] == "drift"),
        "no drift of {field}"
    );
}

/// The first that a status has of this list, with this value in this field.
fn await_status(site: &Site, list: &str, pointer: &str, value: &str) -> Value {
    let find = || {
        site.status()[list]
            .as_array()?
            .iter()
            .find(|it| it.pointer(pointer) == Some(&json!(value)))
            .cloned()
    };
    let mut found = None;
    eventually(value, || found.insert(find()).is_some());
    found.flatten().unwrap()
}

fn is_installed_kept_and_removed(helm: &str) {
    let site = site_with(helm);
    let daemon = site.daemon();
    eventually("a cluster", || site.status()["inSync"] == true);
    assert_eq!(releases(&site), ["hello-1.0.0 1 deployed"]);

    // The charts are served from the factory's address.
    site.sim().inject(Fault::FactoryUnreachable).unwrap();
    let (runs, writes) = (helm_runs(&site), site.writes());
    (0..3).for_each(|_| drop(site.control("sync").succeed()));
    site.kedge("plan").succeed();
    assert_eq!(
        (helm_runs(&site), site.writes(), &site.status()["inSync"]),
        (runs, writes, &json!(true))
    );

    site.write("k8s/hello/version", "1.1.0\n");
    let commit = site.commit();
    eventually("a failed fetch", || {
        daemon.log().contains("the chart cannot be fetched")
    });
    site.sim().inject(Fault::Clear).unwrap();
    site.await_sync(&commit);
    assert_eq!(releases(&site), ["hello-1.1.0 2 deployed"]);

    site.write(VALUES, "message: 'yes'\nreplicas: 2\n");
    push(&site);
    assert_eq!(get(&site, "configmap/hello")["data"]["message"], "yes");
    site.seal(
        "k8s/hello/values-demo.sops.yaml",
        &format!("message: {SECRET}\n"),
    );
    push(&site);

    let edit = "kubectl -n hello set image deployment/hello hello=registry.example/other";
    await_correction(
        &site,
        &daemon,
        edit,
        "Deployment/hello spec.template.spec.containers.0.image",
    );
    await_correction(
        &site,
        &daemon,
        "kubectl -n hello scale deployment/hello --replicas 3",
        "Deployment/hello spec.replicas",
    );
    await_correction(
        &site,
        &daemon,
        "kubectl -n hello delete configmap/hello",
        "ConfigMap/hello",
    );
    assert_eq!(get(&site, "deployment/hello")["spec"]["replicas"], 2);
    assert_eq!(get(&site, "configmap/hello")["data"]["message"], SECRET);
    assert_eq!(releases(&site), ["hello-1.1.0 4 deployed"]);

    await_correction(
        &site,
        &daemon,
        &format!("{helm} -n hello rollback hello 1"),
        "version",
    );
    assert_eq!(releases(&site), ["hello-1.1.0 6 deployed"]);
    await_correction(
        &site,
        &daemon,
        &format!("{helm} -n hello uninstall hello"),
        "chart",
    );
    assert_eq!(releases(&site), ["hello-1.1.0 1 deployed"]);

    site.change(
        COMPONENT,
        "namespace:",
        "ignore: [{kind: Deployment, fields: [spec.replicas]}]\nnamespace:",
    );
    push(&site);
    site.real("kubectl -n hello scale deployment/hello --replicas 3")
        .succeed();
    site.kedge("plan").succeed();

    site.change(CLUSTER, "components: [hello]\n", "");
    site.commit();
    let removal = await_status(&site, "changes", "/waits/on", "approval");
    assert_eq!(
        (&removal["impact"], releases(&site).len()),
        (&json!("destructive"), 1)
    );
    site.control(&format!("approve {}", removal["id"].as_str().unwrap()))
        .succeed();
    eventually("the removal", || site.status()["inSync"] == true);
    assert!(releases(&site).is_empty() && get(&site, "deployment/hello").is_null());

    for (place, text) in files_under(site.home()) {
        assert!(
            !forms(SECRET).iter().any(|form| text.contains(form)),
            "the secret is in {place}"
        );
    }
}

#[test]
#[ignore = "interop"]
fn a_release_is_installed_kept_and_removed_with_helm_4() {
    is_installed_kept_and_removed("helm");
}

#[test]
#[ignore = "interop"]
fn a_release_is_installed_kept_and_removed_with_helm_3() {
    is_installed_kept_and_removed("helm3");
}

#[test]
#[ignore = "interop"]
fn a_failed_upgrade_rolls_back_alerts_once_and_holds_its_dependants() {
    let site = site_with("helm").built();
    site.write(
        "k8s/sign/component.yaml",
        "namespace: hello\nafter: [hello]\nsecrets: {sign: {data: {text: open}}}\n",
    );
    site.change(CLUSTER, "[hello]", "[hello, sign]");
    site.write(VALUES, "replicas: -1\n");
    site.commit();
    let daemon = site.daemon();
    let await_rollback = |revision: u32| {
        eventually("a rollback", || {
            releases(&site) == [format!("hello-1.0.0 {revision} deployed")]
        });
        await_status(&site, "changes", "/waits/reason", "it has failed");
        await_status(&site, "findings", "/kind", "halted")["message"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let reason = await_rollback(3);
    assert!(
        reason.contains("rolled back to revision 1") && reason.contains("spec.replicas"),
        "{reason}"
    );
    await_status(&site, "changes", "/waits/reason", "hello is held up");
    // The chart may be rendered again, which writes nothing.
    let writing_runs = || {
        let is_write = |run: &&str| {
            (run.starts_with("upgrade") || run.starts_with("rollback"))
                && !run.contains("--dry-run")
        };
        helm_runs(&site).lines().filter(is_write).count()
    };
    let runs = writing_runs();
    for _ in 0..3 {
        site.control("sync").succeed();
    }
    assert_eq!(
        (
            writing_runs(),
            daemon.lines("level", "ERROR").len(),
            get(&site, "secret/sign")
        ),
        (runs, 1, Value::Null)
    );
    assert_eq!(
        get(&site, "configmap/hello")["data"]["message"],
        "Hello from Git"
    );

    site.control("resume").succeed();
    await_rollback(5);

    site.write(VALUES, "nodeSelector: {gpu: 'yes'}\n");
    site.change(COMPONENT, "namespace:", "timeout: 3s\nnamespace:");
    site.commit();
    assert!(await_rollback(7).contains("after 3s, Deployment/hello"));

    site.write(VALUES, "message: Mended\n");
    site.change(COMPONENT, "timeout: 3s\n", "");
    push(&site);
    assert!(releases(&site) == ["hello-1.0.0 8 deployed"] && get(&site, "secret/sign").is_object());
}

/// Its hook is suspended, so an upgrade hangs for as long as there was a ConfigMap `gate`
/// when it began.
const GATED: &str = r#"apiVersion: v1
kind: ConfigMap
metadata: {name: hello}
data: {message: {{ .Values.message | quote }}}
{{- if lookup "v1" "ConfigMap" .Release.Namespace "gate" }}
---
apiVersion: batch/v1
kind: Job
metadata: {name: wait, annotations: {helm.sh/hook: pre-upgrade}}
spec: {suspend: true, template: {spec: {restartPolicy: Never, containers: [{name: wait, image: registry.example/wait}]}}}
{{- end }}
"#;

fn site_with_gated_chart() -> Site {
    let site = site_with("helm");
    site.write(
        "charts/gated/Chart.yaml",
        "apiVersion: v2\nname: gated\nversion: 1.0.0\n",
    );
    site.write("charts/gated/templates/all.yaml", GATED);
    site.write(COMPONENT, "chart: charts/gated\n");
    site
}

#[test]
#[ignore = "interop"]
fn a_killed_kedges_pending_release_is_recovered_and_a_persons_is_reported() {
    let site = site_with_gated_chart().built();
    let gate = |verb: &str| {
        site.real(&format!("kubectl -n hello {verb} configmap gate"))
            .succeed()
    };
    gate("create");
    site.write(VALUES, "message: Second\n");
    let (commit, daemon) = (site.commit(), site.daemon());
    eventually("a pending upgrade", || {
        releases(&site) == ["gated-1.0.0 2 pending-upgrade"]
    });
    drop(daemon);
    std::fs::remove_dir_all(site.home().join("state")).unwrap();
    gate("delete");
    let _daemon = site.daemon();
    site.await_sync(&commit);
    assert_eq!(releases(&site), ["gated-1.0.0 3 deployed"]);
    assert_eq!(get(&site, "configmap/hello")["data"]["message"], "Second");

    gate("create");
    let mut by_hand =
        site.real("helm -n hello upgrade hello site/charts/gated --set message=Third");
    let mut by_hand = by_hand.stdout(Stdio::null()).spawn().unwrap();
    let notice = await_status(&site, "findings", "/kind", "notice");
    by_hand.kill().unwrap();
    by_hand.wait().unwrap();
    gate("delete");
    let writes = site.writes();
    (0..3).for_each(|_| drop(site.control("sync").succeed()));
    assert!(
        notice["message"]
            .as_str()
            .unwrap()
            .contains("kedge did not start"),
        "{notice}"
    );
    assert_eq!(
        (releases(&site), site.writes()),
        (vec!["gated-1.0.0 4 pending-upgrade".into()], writes)
    );
    site.real("helm -n hello rollback hello").succeed();
    site.await_sync(&commit);
    assert_eq!(releases(&site), ["gated-1.0.0 5 deployed"]);
}

#[test]
#[ignore = "interop"]
fn a_persons_release_is_taken_over_with_consent_and_can_be_let_go() {
    let site = site_with_gated_chart();
    site.change(CLUSTER, "[hello]", "[]");
    let site = site.built();
    site.real(
        "helm -n hello install hello site/charts/gated --create-namespace --set message=Mine",
    )
    .succeed();
    site.change(CLUSTER, "components: []", "components: [hello]");
    let asked = site.kedge("apply --yes --json").run();
    let change = serde_json::from_str::<Value>(&asked.stdout).unwrap()["changes"][0].take();
    assert!(
        asked.code == Some(2)
            && change["waits"]["reason"]
                .as_str()
                .unwrap()
                .contains("takes it over"),
        "{asked:?}"
    );
    assert_eq!(releases(&site), ["gated-1.0.0 1 deployed"]);
    site.kedge(&format!(
        "apply --yes --approve {}",
        change["id"].as_str().unwrap()
    ))
    .succeed();
    assert_eq!(
        get(&site, "configmap/hello")["data"]["message"],
        "Hello from Git"
    );

    site.change(
        "charts/gated/templates/all.yaml",
        "{message:",
        "{added: here, message:",
    );
    site.kedge("apply --yes").succeed();
    assert_eq!(get(&site, "configmap/hello")["data"]["added"], "here");

    site.write(COMPONENT, "chart: charts/gated\nmanage: once\n");
    site.kedge("apply --yes").succeed();
    site.real("helm -n hello upgrade hello site/charts/gated --set message=Theirs")
        .succeed();
    site.kedge("plan").succeed();
    site.change(CLUSTER, "[hello]", "[]");
    site.kedge("apply --yes").succeed();
    assert_eq!(releases(&site), ["gated-1.0.0 4 deployed"]);
}

/// Only helm 3 lets an `env` name repeat.
const AWKWARD: &str = "apiVersion: v1
kind: Service
metadata: {name: hello}
spec: {ports: [{name: http, port: 80, targetPort: 80}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: hello}
spec:
  selector: {matchLabels: {app: hello}}
  template:
    metadata: {labels: {app: hello}}
    spec:
      nodeSelector: {{ toJson .Values.nodeSelector }}
      containers: [{name: hello, image: registry.example/hello, env: [{name: A, value: a}, {name: A, value: b}]}]
";

#[test]
#[ignore = "interop"]
fn an_awkward_chart_is_repaired_and_can_take_in_a_plain_object() {
    const SIGN: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: sign}}\n";
    let site = site_with("helm3");
    site.write(
        "charts/odd/Chart.yaml",
        "apiVersion: v2\nname: odd\nversion: 1.0.0\n",
    );
    site.write("charts/odd/templates/all.yaml", AWKWARD);
    site.write("sign.yaml", SIGN);
    site.write(
        COMPONENT,
        "chart: charts/odd\nmanifests: {before: [sign.yaml]}\n",
    );
    let site = site.built();
    for (edit, drift) in [
        (
            r#"kubectl -n hello patch service hello --type=json -p [{"op":"add","path":"/spec/ports/0/port","value":8080}]"#,
            "8080 → 80",
        ),
        (
            "kubectl -n hello set image deployment/hello hello=registry.example/other",
            "example/other →",
        ),
        (
            "kubectl -n hello delete deployment/hello",
            "Deployment/hello",
        ),
        (
            &format!("helm3 -n hello upgrade hello site/charts/odd --set message={SECRET}"),
            "(redacted) → Hello from Git",
        ),
    ] {
        site.real(edit).succeed();
        let shown = site.kedge("apply --yes").succeed();
        assert!(shown.contains(drift) && !shown.contains(SECRET), "{shown}");
        site.kedge("plan").succeed();
    }

    site.write("charts/odd/templates/sign.yaml", SIGN);
    site.write(COMPONENT, "chart: charts/odd\n");
    let uid = get(&site, "configmap/sign")["metadata"]["uid"].take();
    site.kedge("apply --yes").succeed();
    let sign = get(&site, "configmap/sign")["metadata"].take();
    assert_eq!(
        (
            &sign["annotations"]["meta.helm.sh/release-name"],
            &sign["uid"]
        ),
        (&json!("hello"), &uid)
    );

    site.write(
        COMPONENT,
        "chart: charts/odd\ntimeout: 2s\nignore: [{kind: Deployment}]\n",
    );
    site.write(VALUES, "nodeSelector: {gpu: 'yes'}\n");
    assert!(
        site.kedge("apply --yes")
            .run()
            .stderr
            .contains("is rolled back")
    );
}
