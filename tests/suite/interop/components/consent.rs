//! What a chart would delete or take over is named, and waits for consent.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{COMPONENT, VALUES, get, helm_runs, releases, site_with};
use crate::process::{CLUSTER, Site, eventually};
use crate::support::programs::Run;

const SIGN: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: sign}}\n";

pub fn claim(metadata: &str) -> String {
    let spec = "{accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}";
    format!(
        "---\napiVersion: v1\nkind: PersistentVolumeClaim\nmetadata: {{ {metadata} }}\nspec: {spec}\n"
    )
}

pub fn crd(kind: &str, fields: &[&str]) -> String {
    let properties: serde_json::Map<_, _> = fields
        .iter()
        .map(|it| (it.to_string(), json!({"type": "string"})))
        .collect();
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": properties}});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.example.com")},
        "spec": {
            "group": "example.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    });
    format!("---\n{definition:#}\n")
}

fn stateful_set(name: &str, replicas: u32, policy: &str) -> String {
    format!(
        "---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{name: {name}}}
spec:
  replicas: {replicas}
  podManagementPolicy: Parallel
  persistentVolumeClaimRetentionPolicy: {{ {policy} }}
  selector: {{matchLabels: {{app: {name}}} }}
  template:
    metadata: {{labels: {{app: {name}}} }}
    spec: {{containers: [{{name: main, image: registry.example/db}}]}}
  volumeClaimTemplates:
    - metadata: {{name: data}}
      spec: {{accessModes: [ReadWriteOnce], resources: {{requests: {{storage: 1Gi}} }} }}
"
    )
}

/// Makes `hello` a chart in Git with this one template.
pub fn chart(site: &Site, template: &str) {
    site.write(
        "charts/db/Chart.yaml",
        "apiVersion: v2\nname: db\nversion: 1.0.0\n",
    );
    site.write("charts/db/templates/all.yaml", template);
    site.write(COMPONENT, "chart: charts/db\n");
}

pub fn by_hand(site: &Site, objects: &str) {
    site.write("../objects.yaml", objects);
    site.real("kubectl -n hello apply --server-side --field-manager person -f objects.yaml")
        .succeed();
}

/// The one change that a command leaves waiting for approval.
pub fn held(site: &Site, command: &str) -> Value {
    let ran = site.kedge(&format!("{command} --json")).run();
    let mut changes = serde_json::from_str::<Value>(&ran.stdout).unwrap()["changes"].take();
    assert!(
        changes[0]["waits"]["on"] == "approval" && changes[1].is_null(),
        "{}",
        ran.stdout
    );
    changes[0].take()
}

/// The objects that a change says it would delete.
pub fn lost(change: &Value) -> Vec<&str> {
    let fields = change["fields"].as_array().unwrap().iter();
    fields
        .filter(|field| field["old"] == "present")
        .map(|field| field["name"].as_str().unwrap())
        .collect()
}

pub fn approve(site: &Site, change: &Value) {
    site.kedge(&format!(
        "apply --yes --approve {}",
        change["id"].as_str().unwrap()
    ))
    .succeed();
}

pub fn stands(site: &Site, object: &str) -> bool {
    let object = get(site, object);
    object.is_object() && object["metadata"]["deletionTimestamp"].is_null()
}

fn an_upgrade_names_what_it_would_delete(helm: &str) {
    let site = site_with(helm);
    let kept = claim("name: kept, annotations: {helm.sh/resource-policy: keep}");
    let spare = "---\n{apiVersion: v1, kind: Namespace, metadata: {name: spare}}\n";
    let others = [&kept, spare, &claim("name: pinned"), &crd("Widget", &[])].concat();
    chart(&site, &format!("{SIGN}{}{others}", claim("name: data")));
    let site = site.built();
    site.real("kubectl -n hello annotate pvc/pinned helm.sh/resource-policy=keep")
        .succeed();
    site.write("../objects.yaml", &claim("name: inside"));
    site.real("kubectl -n spare create -f objects.yaml")
        .succeed();

    chart(&site, &format!("{SIGN}{}{others}", claim("name: renamed")));
    let writes = site.writes();
    let renaming = held(&site, "plan");
    assert_eq!(
        (lost(&renaming), &renaming["impact"]),
        (vec!["PersistentVolumeClaim/data"], &json!("destructive"))
    );
    assert_eq!(site.writes(), writes);

    chart(&site, SIGN);
    let dropping = held(&site, "apply --yes");
    let named = [
        "CustomResourceDefinition/widgets.example.com",
        "Namespace/spare",
        "PersistentVolumeClaim/data",
        "PersistentVolumeClaim/inside in spare",
    ];
    assert_eq!(lost(&dropping), named);

    // The same commit would now delete more.
    site.real("kubectl -n hello annotate pvc/pinned helm.sh/resource-policy-")
        .succeed();
    let longer = held(
        &site,
        &format!("apply --yes --approve {}", dropping["id"].as_str().unwrap()),
    );
    assert!(
        lost(&longer).contains(&"PersistentVolumeClaim/pinned") && stands(&site, "pvc/data"),
        "{longer}"
    );
    approve(&site, &longer);
    assert_eq!(
        ["pvc/data", "pvc/kept", "pvc/pinned"].map(|claim| stands(&site, claim)),
        [false, true, false]
    );
}

#[test]
#[ignore = "interop"]
fn an_upgrade_names_what_it_would_delete_with_helm_4() {
    an_upgrade_names_what_it_would_delete("helm");
}

#[test]
#[ignore = "interop"]
fn an_upgrade_names_what_it_would_delete_with_helm_3() {
    an_upgrade_names_what_it_would_delete("helm3");
}

fn an_install_adds_missing_crds_and_leaves_others_alone(helm: &str) {
    let site = site_with(helm);
    site.change(CLUSTER, "[hello]", "[]");
    let site = site.built();
    by_hand(&site, &crd("Widget", &["size", "allowFrom"]));
    let theirs = get(&site, "crd/widgets.example.com")["spec"].take();
    chart(
        &site,
        "{apiVersion: example.com/v1, kind: Gadget, metadata: {name: first}}\n",
    );
    site.write(
        "charts/db/crds/all.yaml",
        &(crd("Widget", &["size"]) + &crd("Gadget", &[])),
    );
    let dependency =
        "dependencies: [{name: extra, version: 1.0.0, condition: extra.enabled}]\nversion:";
    site.change("charts/db/Chart.yaml", "version:", dependency);
    site.write(
        "charts/db/charts/extra/Chart.yaml",
        "apiVersion: v2\nname: extra\nversion: 1.0.0\n",
    );
    site.write("charts/db/charts/extra/crds/all.yaml", &crd("Extra", &[]));
    site.write(VALUES, "extra: {enabled: false}\n");
    // This one needs no kind that is missing, so helm can render it against the cluster.
    site.write(
        "charts/shop/Chart.yaml",
        "apiVersion: v2\nname: shop\nversion: 1.0.0\n",
    );
    site.write("charts/shop/templates/all.yaml", SIGN);
    site.write("charts/shop/crds/all.yaml", &crd("Widget", &["size"]));
    site.write("k8s/shop/component.yaml", "chart: charts/shop\n");
    site.change(CLUSTER, "components: []", "components: [hello, shop]");
    let writes = site.writes();
    let planned = site.kedge("plan").run();
    let asks =
        "widgets.example.com exists and is not kedge's, so this takes it over (`crds: install`";
    assert!(
        planned.stdout.contains(asks) && planned.stdout.contains("fields to drop: allowFrom"),
        "{planned:?}"
    );
    for component in [COMPONENT, "k8s/shop/component.yaml"] {
        site.change(component, "chart:", "crds: install\nchart:");
    }
    let planned = site.kedge("plan").run();
    assert!(
        planned.code == Some(2) && planned.stdout.contains("[safe") && site.writes() == writes,
        "{planned:?}"
    );
    site.kedge("apply --yes").succeed();
    assert_eq!(get(&site, "crd/widgets.example.com")["spec"], theirs);
    assert!(stands(&site, "gadget/first") && !stands(&site, "crd/extras.example.com"));
}

#[test]
#[ignore = "interop"]
fn an_install_adds_missing_crds_and_leaves_others_alone_with_helm_4() {
    an_install_adds_missing_crds_and_leaves_others_alone("helm");
}

#[test]
#[ignore = "interop"]
fn an_install_adds_missing_crds_and_leaves_others_alone_with_helm_3() {
    an_install_adds_missing_crds_and_leaves_others_alone("helm3");
}

#[test]
#[ignore = "interop"]
fn claims_that_go_with_a_stateful_set_or_an_owner_are_named() {
    let site = site_with("helm");
    let sets = |replicas| {
        stateful_set("safe", replicas, "") + &stateful_set("scaled", replicas, "whenScaled: Delete")
    };
    chart(
        &site,
        &[
            SIGN,
            &sets(2),
            &stateful_set("gone", 1, "whenDeleted: Delete"),
        ]
        .concat(),
    );
    let site = site.built();
    let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "sign", "uid": get(&site, "cm/sign")["metadata"]["uid"]});
    let volume = "---\napiVersion: v1\nkind: PersistentVolume\nmetadata: {name: disk}\nspec: {accessModes: [ReadWriteOnce], \
        capacity: {storage: 1Gi}, hostPath: {path: /tmp/disk}, persistentVolumeReclaimPolicy: Delete}\n";
    let owned = claim(&format!("name: owned, ownerReferences: [{owner}]"))
        .replace("spec: {", "spec: {volumeName: disk, ");
    by_hand(&site, &(owned + volume));

    chart(&site, &sets(1));
    let named = [
        "PersistentVolume/disk",
        "PersistentVolumeClaim/data-gone-0",
        "PersistentVolumeClaim/data-scaled-1",
        "PersistentVolumeClaim/owned",
    ];
    assert_eq!(lost(&held(&site, "apply --yes")), named);
}

#[test]
#[ignore = "interop"]
fn a_hook_replaces_nothing_unasked_and_a_removal_names_what_helm_would_delete() {
    let site = site_with("helm");
    let cache = claim("name: cache, annotations: {helm.sh/hook: 'pre-install,pre-delete'}");
    let kept = claim("name: kept, annotations: {helm.sh/resource-policy: keep}");
    let objects = [cache, kept, claim("name: data")].concat();
    chart(&site, &objects);
    let site = site.built();
    by_hand(
        &site,
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: theirs}, data: {owner: person}}",
    );
    let hook = "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: theirs, annotations: {helm.sh/hook: pre-upgrade}}}\n";
    chart(&site, &(objects + hook));
    let upgrade = held(&site, "apply --yes --allow-destroy");
    assert!(
        upgrade["waits"]["reason"]
            .as_str()
            .unwrap()
            .contains("ConfigMap/theirs exists and is not kedge's")
    );
    assert_eq!(
        (
            lost(&upgrade).len(),
            &get(&site, "cm/theirs")["data"]["owner"]
        ),
        (0, &json!("person"))
    );
    approve(&site, &upgrade);

    // An uninstall does not look at the live annotation.
    site.real("kubectl -n hello annotate pvc/data helm.sh/resource-policy=keep")
        .succeed();
    site.change(CLUSTER, "[hello]", "[]");
    assert_eq!(
        lost(&held(&site, "apply --yes")),
        ["PersistentVolumeClaim/cache", "PersistentVolumeClaim/data"]
    );
}

#[test]
#[ignore = "interop"]
fn a_rollback_that_would_delete_a_claim_waits_and_a_fix_can_replace_it() {
    let site = site_with("helm");
    chart(&site, SIGN);
    let site = site.built();
    let broken =
        "---\n{apiVersion: v1, kind: Service, metadata: {name: db}, spec: {ports: [{port: -1}]}}\n";
    chart(&site, &[SIGN, &claim("name: data"), broken].concat());
    assert_eq!(
        lost(&held(&site, "apply --yes")),
        ["PersistentVolumeClaim/data"]
    );
    assert!(stands(&site, "pvc/data") && releases(&site) == ["db-1.0.0 2 failed"]);

    let uid = get(&site, "pvc/data")["metadata"]["uid"].take();
    chart(&site, &[SIGN, &claim("name: data")].concat());
    site.kedge("apply --yes").succeed();
    assert_eq!(get(&site, "pvc/data")["metadata"]["uid"], uid);

    chart(
        &site,
        &[SIGN, &claim("name: data"), &claim("name: more"), broken].concat(),
    );
    let rollback = held(&site, "apply --yes");
    assert_eq!(lost(&rollback), ["PersistentVolumeClaim/more"]);
    site.kedge(&format!(
        "apply --yes --approve {}",
        rollback["id"].as_str().unwrap()
    ))
    .run();
    assert!(!stands(&site, "pvc/more") && releases(&site) == ["db-1.0.0 5 deployed"]);
}

#[test]
#[ignore = "interop"]
fn a_chart_that_is_published_again_after_the_plan_does_no_more_than_was_approved() {
    let site = site_with("helm");
    let publish = |version: &str, template: &str| {
        site.write(
            "../db/Chart.yaml",
            &format!("apiVersion: v2\nname: db\nversion: {version}\n"),
        );
        site.write("../db/templates/all.yaml", template);
        site.real("helm package db --destination packages")
            .succeed();
        site.real("helm repo index packages").succeed();
        site.write("k8s/hello/version", version);
    };
    publish(
        "1.0.0",
        &[SIGN, &claim("name: old"), &claim("name: data")].concat(),
    );
    let repository = crate::interop::charts::repository_with_login(&site);
    site.write(COMPONENT, &format!("chart: db\n{repository}"));
    site.commit();
    let _daemon = site.daemon_in_sync();
    let await_approval = |named: &[&str]| {
        let mut change = Value::Null;
        eventually("a wait for approval", || {
            change = site.status()["changes"][0].clone();
            change["waits"]["on"] == "approval" && lost(&change) == named
        });
        change["id"].as_str().unwrap().to_owned()
    };

    publish("1.1.0", &[SIGN, &claim("name: data")].concat());
    site.commit();
    let first = await_approval(&["PersistentVolumeClaim/old"]);
    let runs = helm_runs(&site);
    (0..3).for_each(|_| drop(site.control("sync").succeed()));
    assert_eq!(helm_runs(&site), runs);

    publish("1.1.0", SIGN);
    site.control(&format!("approve {first}")).succeed();
    let second = await_approval(&["PersistentVolumeClaim/data", "PersistentVolumeClaim/old"]);
    assert!(
        second != first && stands(&site, "pvc/data") && releases(&site) == ["db-1.0.0 1 deployed"]
    );
    site.control(&format!("approve {second}")).succeed();
    eventually("the upgrade", || releases(&site) == ["db-1.1.0 2 deployed"]);
}

#[test]
#[ignore = "interop"]
fn a_slow_render_outlasts_a_pass_that_is_cut_short() {
    let site = site_with("helm");
    chart(&site, &[SIGN, &claim("name: data")].concat());
    site.commit();
    let daemon = site.daemon_in_sync();
    let gate = site.home().join("gate");
    let wait = format!("until [ -e {} ]; do sleep 0.1; done\nexec", gate.display());
    site.change("../bin/helm", "exec", &wait);
    let started = || helm_runs(&site).matches("version --template").count();
    let before = started();

    chart(&site, SIGN);
    site.commit();
    eventually("a render", || started() > before);
    daemon.signal(Signal::HUP);
    eventually("a reload", || !daemon.lines("event", "reloaded").is_empty());
    std::fs::write(gate, "").unwrap();
    eventually("a wait for approval", || {
        site.status()["changes"][0]["waits"]["on"] == "approval"
    });
    assert_eq!(started(), before + 1);
}

#[test]
#[ignore = "interop"]
fn a_chart_that_cannot_be_rendered_is_never_safe_and_gets_what_comes_before_it() {
    let site = site_with("helm");
    site.change(CLUSTER, "[hello]", "[]");
    let site = site.built();
    site.change(CLUSTER, "components: []", "components: [hello]");
    let needs_login =
        r#"{{ if not (lookup "v1" "Secret" "hello" "login") }}{{ fail "no login" }}{{ end }}"#;
    chart(&site, &format!("{needs_login}\n{SIGN}"));
    let planned = site.kedge("plan").run().stdout;
    assert!(
        planned.contains("[disruptive") && planned.contains("no login"),
        "{planned}"
    );
    let refused = site.kedge("apply --yes").run();
    assert!(
        refused.code == Some(1) && refused.stderr.contains("helm refuses the chart"),
        "{refused:?}"
    );
    assert!(releases(&site).is_empty());

    site.write(
        COMPONENT,
        "chart: charts/db\nsecrets: {login: {data: {user: db}}}\n",
    );
    site.kedge("apply --yes").succeed();
    assert_eq!(releases(&site), ["db-1.0.0 1 deployed"]);
}
