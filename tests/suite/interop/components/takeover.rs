//! Objects that another tool has applied become a chart's, in place.

use std::process::Stdio;

use serde_json::{Value, json};

use super::consent::{approve, by_hand, chart, crd, held, lost, stands};
use super::{get, releases, site_of};
use crate::process::{CLUSTER, Site};
use crate::support::programs::Run;

const INVENTORY: &str = "kubectl -n kube-system get cm talos-bootstrap-manifests-inventory -o json";

/// A CNI, more or less. `data` is its ConfigMap's.
fn network(namespace: &str, data: &str) -> String {
    format!(
        "---
{{apiVersion: v1, kind: Namespace, metadata: {{name: {namespace}}} }}
---
{{apiVersion: v1, kind: ConfigMap, metadata: {{name: net, namespace: {namespace}}}, data: {{ {data} }} }}
---
{{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {{name: {namespace}-net}}, rules: []}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{name: net, namespace: {namespace}}}
spec:
  selector: {{matchLabels: {{app: net}} }}
  template:
    metadata: {{labels: {{app: net}} }}
    spec: {{containers: [{{name: agent, image: registry.example/net}}]}}
"
    )
}

fn uids(site: &Site, namespace: &str, more: &str) -> String {
    let objects = format!("ns/{namespace} cm/net clusterrole/{namespace}-net ds/net{more}");
    site.real(&format!(
        "kubectl -n {namespace} get {objects} -o jsonpath={{..metadata.uid}}"
    ))
    .succeed()
}

fn without_components(helm: &str) -> Site {
    let site = site_of(1, helm);
    site.change(CLUSTER, "[hello]", "[]");
    site
}

fn list(site: &Site) {
    site.change(CLUSTER, "components: []", "components: [hello]");
}

/// The next plan is empty, a hand edit is corrected, and a Kubernetes upgrade leaves them alone.
fn assert_it_is_kedges(site: &Site) {
    site.kedge("plan").succeed();
    site.real(r#"kubectl -n hello patch cm net -p {"data":{"mode":"edited"}}"#)
        .succeed();
    site.kedge("apply --yes").succeed();
    let before = get(site, "cm/net");
    assert_eq!(before["data"]["mode"], "native");

    site.change(CLUSTER, "1.36.5", "1.36.6");
    let shown = site.kedge("apply --yes --allow-destroy").succeed();
    assert!(shown.contains("upgrade kubernetes"), "{shown}");
    assert_eq!(get(site, "cm/net"), before);
}

fn what_kubectl_applied_is_taken_over(helm: &str) {
    let site = without_components(helm).built();
    let widget = |size| {
        format!(
            "---\n{{apiVersion: example.com/v1, kind: Widget, metadata: {{name: one}}, size: {size}}}\n"
        )
    };
    let hook = "---\n{apiVersion: v1, kind: ServiceAccount, metadata: {name: setup, annotations: {helm.sh/hook: pre-install}}}\n";
    let kubectl = |flags: &str, objects: &str| {
        site.write("../objects.yaml", objects);
        site.real(&format!("kubectl -n hello apply -f objects.yaml {flags}"))
            .succeed();
    };
    kubectl("--server-side", &crd("Widget", &["size"]));
    kubectl(
        "--server-side",
        &(network("hello", "mode: tunnel, debug: 'no', theirs: kept") + hook),
    );
    site.real("kubectl wait --for=condition=Established crd/widgets.example.com")
        .succeed();
    kubectl("--server-side=false", &widget("small"));
    let more = " sa/setup widget/one crd/widgets.example.com";
    let before = uids(&site, "hello", more);
    let template = |data| [&network("hello", data), hook, &widget("large")].concat();
    site.write("charts/db/crds/all.yaml", &crd("Widget", &["size"]));
    list(&site);

    chart(
        &site,
        &template("mode: native").replace("app: net", "app: other"),
    );
    let writes = site.writes();
    let refused = site.kedge("apply --yes --allow-destroy").run();
    assert!(
        refused.code == Some(1)
            && refused
                .stderr
                .contains("DaemonSet/net cannot be changed in place")
            && refused.stderr.contains("spec.selector"),
        "{refused:?}"
    );

    chart(&site, &template("mode: native, debug: 'no'"));
    let change = held(&site, "apply --yes --allow-destroy");
    let planned = site.kedge("plan").run().stdout;
    for line in [
        "DaemonSet/net: someone else's → taken over from kubectl",
        "Widget/one: someone else's → taken over from kubectl-client-side-apply",
        "widgets.example.com: someone else's → taken over from kubectl",
        "ConfigMap/net data.mode: tunnel → native",
        "ConfigMap/net data.theirs: not in Git → left as it is",
        "Widget/one size: small → large",
    ] {
        assert!(planned.contains(line), "{line} is not in {planned}");
    }
    assert_eq!(site.writes(), writes);
    approve(&site, &change);
    assert_eq!(releases(&site), ["db-1.0.0 1 deployed"]);
    assert_eq!(get(&site, "widget/one")["size"], "large");
    assert_it_is_kedges(&site);

    // kubectl no longer shares the field, so it goes when the chart drops it.
    chart(&site, &template("mode: native"));
    site.kedge("apply --yes").succeed();
    assert_eq!(
        get(&site, "cm/net")["data"],
        json!({"mode": "native", "theirs": "kept"})
    );
    assert_eq!(uids(&site, "hello", more), before);
}

#[test]
#[ignore = "interop"]
fn what_kubectl_applied_is_taken_over_with_helm_4() {
    what_kubectl_applied_is_taken_over("helm");
}

#[test]
#[ignore = "interop"]
fn what_kubectl_applied_is_taken_over_with_helm_3() {
    what_kubectl_applied_is_taken_over("helm3");
}

fn with_inline_manifests(helm: &str) -> Site {
    let site = without_components(helm);
    let manifest = network("hello", "mode: tunnel");
    let document = json!({"apiVersion": "v1alpha1", "kind": "KubeInlineManifestConfig", "name": "net", "manifest": manifest});
    site.write("talos/inline.yaml", &document.to_string());
    site.change(
        CLUSTER,
        "    all: [",
        "    controlplane: [talos/inline.yaml]\n    all: [",
    );
    let site = site.built();
    chart(&site, &network("hello", "mode: native"));
    list(&site);
    site
}

fn drop_inline_manifests(site: &Site) {
    site.change(CLUSTER, "    controlplane: [talos/inline.yaml]\n", "");
}

#[test]
#[ignore = "interop"]
fn what_talos_applied_is_taken_over_and_neither_restored_nor_pruned() {
    let site = with_inline_manifests("helm");
    let before = uids(&site, "hello", "");
    let planned = site.kedge("plan").run();
    assert!(
        planned
            .stdout
            .contains("DaemonSet/net: someone else's → taken over from Talos's manifests")
            && planned
                .stdout
                .contains("ConfigMap/net data.mode: (redacted) → native")
            && planned
                .stderr
                .contains("Talos's manifests still hold its objects"),
        "{planned:?}"
    );
    // An old value stays hidden, whoever has claimed the object since.
    let tracking =
        "kubectl -n hello annotate cm net argocd.argoproj.io/tracking-id=net:/ConfigMap:hello/net";
    site.real(tracking).succeed();
    let planned = site.kedge("plan").run().stdout;
    assert!(
        planned.contains("Argo CD") && !planned.contains("tunnel"),
        "{planned}"
    );
    approve(&site, &held(&site, "plan"));
    site.change("talos/inline.yaml", "tunnel", "direct");
    site.kedge("apply --yes").succeed();
    assert_it_is_kedges(&site);
    let annotations = get(&site, "ds/net")["metadata"]["annotations"].take();
    assert_eq!(annotations["config.k8s.io/owning-inventory"], "kedge");

    assert!(site.real(INVENTORY).succeed().contains("hello_net"));
    drop_inline_manifests(&site);
    site.kedge("apply --yes --allow-destroy").succeed();
    assert!(!site.real(INVENTORY).succeed().contains("hello"));
    assert_eq!(
        (uids(&site, "hello", ""), site.reboots()),
        (before, vec![0])
    );
}

#[test]
#[ignore = "interop"]
fn one_commit_can_move_objects_from_talos_to_a_chart_with_an_old_helm_3() {
    let site = with_inline_manifests("helm3");
    // As it was before `--take-ownership`.
    let script = "../bin/helm";
    site.change(
        script,
        "exec ",
        "[ \"$1\" = version ] && printf v3.13.2 && exit\nexec ",
    );
    let before = uids(&site, "hello", "");
    drop_inline_manifests(&site);
    approve(&site, &held(&site, "apply --yes --allow-destroy"));
    assert_eq!(get(&site, "cm/net")["data"]["mode"], "native");
    assert!(!site.real(INVENTORY).succeed().contains("hello_net"));
    assert!(!super::helm_runs(&site).contains("--take-ownership"));
    assert_eq!(uids(&site, "hello", ""), before);
}

#[test]
#[ignore = "interop"]
fn a_manager_that_is_at_work_is_named_and_a_rollback_spares_what_was_taken_over() {
    const SIGN: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: sign}}\n";
    let site = site_of(1, "helm");
    chart(&site, SIGN);
    let site = site.built();
    let map = |name: &str, metadata: &str| {
        format!(
            "---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name}, {metadata}}}}}\n"
        )
    };
    let argo = "annotations: {argocd.argoproj.io/tracking-id: 'net:/ConfigMap:hello/argo'}";
    let flux = "labels: {kustomize.toolkit.fluxcd.io/name: base, kustomize.toolkit.fluxcd.io/namespace: hello}";
    by_hand(&site, &(map("argo", argo) + &map("flux", flux)));
    let kustomizations = crd("Kustomization", &[])
        .replace("example.com", "kustomize.toolkit.fluxcd.io")
        .replace(
            "\"properties\"",
            "\"x-kubernetes-preserve-unknown-fields\": true, \"properties\"",
        );
    by_hand(&site, &kustomizations);
    site.real("kubectl wait --for=condition=Established crd --all")
        .succeed();
    let warnings = |is_suspended: bool| {
        let kind = "apiVersion: kustomize.toolkit.fluxcd.io/v1, kind: Kustomization";
        by_hand(
            &site,
            &format!(
                "---\n{{{kind}, metadata: {{name: base}}, spec: {{suspend: {is_suspended}}}}}"
            ),
        );
        let said = site.kedge("plan").run().stderr;
        [
            "argocd app delete net --cascade=false",
            "flux -n hello suspend kustomization base",
        ]
        .map(|hint| said.contains(hint))
    };
    let broken =
        "---\n{apiVersion: v1, kind: Service, metadata: {name: db}, spec: {ports: [{port: -1}]}}\n";
    let objects = [SIGN, &map("argo", ""), &map("flux", "")].concat();
    chart(&site, &(objects.clone() + broken));
    assert_eq!(
        [warnings(false), warnings(true)],
        [[true, true], [true, false]]
    );

    let id = held(&site, "plan")["id"].take();
    let rollback = held(
        &site,
        &format!("apply --yes --approve {}", id.as_str().unwrap()),
    );
    assert_eq!(lost(&rollback), ["ConfigMap/argo", "ConfigMap/flux"]);
    chart(&site, &objects);
    site.kedge("apply --yes").succeed();
    for object in ["cm/argo", "cm/flux"] {
        let metadata = get(&site, object)["metadata"].to_string();
        assert!(
            stands(&site, object) && !metadata.contains("argoproj") && !metadata.contains("fluxcd")
        );
    }
}

#[test]
#[ignore = "interop"]
fn a_takeover_survives_a_kill_after_any_write() {
    let site = without_components("helm").built();
    chart(
        &site,
        &network("NAME", "mode: native").replace("NAME", "{{ .Release.Name }}"),
    );
    for writes in 1.. {
        let name = format!("net{writes}");
        site.write("../objects.yaml", &network(&name, "mode: tunnel"));
        site.real("kubectl apply --server-side -f objects.yaml")
            .succeed();
        let before = uids(&site, &name, "");
        // Once it is ready it is let go, so that later rounds need not read it.
        site.write(
            &format!("k8s/{name}/component.yaml"),
            "chart: charts/db\nmanage: once\n",
        );
        site.change(CLUSTER, "components: [", &format!("components: [{name}, "));
        let change = held(&site, "plan");

        let last = site.writes() + writes;
        let mut apply = site.kedge(&format!(
            "apply --yes --approve {}",
            change["id"].as_str().unwrap()
        ));
        let mut apply = apply
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        while site.writes() < last && apply.try_wait().unwrap().is_none() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        let was_killed = site.writes() >= last;
        apply.kill().unwrap();
        apply.wait().unwrap();

        approve(&site, &change);
        let map = site
            .real(&format!("kubectl -n {name} get cm net -o json"))
            .succeed();
        let map: Value = serde_json::from_str(&map).unwrap();
        assert_eq!(
            (uids(&site, &name, ""), &map["data"]["mode"]),
            (before, &json!("native")),
            "{name}"
        );
        if !was_killed {
            assert!(writes > 8 && releases(&site).iter().all(|it| it.ends_with("deployed")));
            break;
        }
    }
}
