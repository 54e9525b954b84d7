//! A chart's `crds/` are applied before its release, watched, and never deleted.

use serde_json::{Value, json};

use super::consent::{approve, chart, crd, held, stands};
use super::{COMPONENT, get, helm_runs, releases, site_of};
use crate::process::{CLUSTER, Site};
use crate::support::programs::Run;

const WIDGETS: &str = "charts/db/crds/widget.yaml";

fn fields(site: &Site, plural: &str) -> Vec<String> {
    let crd = get(site, &format!("crd/{plural}.example.com"));
    let schema = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    let names = schema["properties"].as_object().into_iter().flatten();
    names.map(|(name, _)| name.clone()).collect()
}

fn widget(fields: &str) -> String {
    format!(
        "---\n{{apiVersion: example.com/v1, kind: Widget, metadata: {{name: one}}, {fields}}}\n"
    )
}

fn they_follow_the_chart(helm: &str) {
    let site = site_of(1, helm);
    let part = "charts/db/charts/part/crds/part.yaml";
    let moved = crd("Gadget", &["size"]);
    chart(&site, &(widget("size: small") + &moved));
    site.write(WIDGETS, &crd("Widget", &["size"]));
    site.write(
        "charts/db/charts/part/Chart.yaml",
        "apiVersion: v2\nname: part\nversion: 1.0.0\n",
    );
    site.write(part, &crd("Part", &["size"]));
    let site = site.built();
    let gadgets = get(&site, "crd/gadgets.example.com")["metadata"]["uid"].take();

    // The new template needs the new field.
    chart(&site, &widget("size: small, colour: red"));
    site.write(WIDGETS, &(crd("Widget", &["size", "colour"]) + &moved));
    site.write(
        part,
        &(crd("Part", &["size", "weight"]) + &crd("Bolt", &[])),
    );
    let planned = site.kedge("plan").run().stdout;
    for line in [
        "[disruptive]",
        "widgets.example.com fields to add: (none) → colour",
        "bolts.example.com",
    ] {
        assert!(planned.contains(line), "{planned}");
    }
    site.kedge("apply --yes").succeed();
    assert_eq!(get(&site, "widget/one")["colour"], "red");
    assert_eq!(fields(&site, "parts"), ["size", "weight"]);
    assert_eq!(
        get(&site, "crd/gadgets.example.com")["metadata"]["uid"],
        gadgets
    );
    let runs = helm_runs(&site);
    site.kedge("plan").succeed();
    assert_eq!(helm_runs(&site), runs);

    let many: Vec<_> = (0..100).map(|number| format!("field{number}")).collect();
    site.write(
        "../edited.yaml",
        &crd("Part", &Vec::from_iter(many.iter().map(|it| &**it))),
    );
    site.real("kubectl patch crd parts.example.com --type=merge --patch-file edited.yaml")
        .succeed();
    site.real("kubectl delete crd bolts.example.com").succeed();
    let planned = site.kedge("plan").run().stdout;
    assert!(
        planned.contains("[safe, drift]")
            && planned.contains("and 95 more")
            && planned.lines().count() < 10,
        "{planned}"
    );
    site.kedge("apply --yes").succeed();
    assert!(fields(&site, "parts") == ["size", "weight"] && stands(&site, "crd/bolts.example.com"));

    site.change(WIDGETS, "\"name\": \"v1\"", "\"name\": \"v2\"");
    let writes = site.writes();
    let refused = site.kedge("apply --yes --allow-destroy").run();
    assert!(
        refused.code == Some(1)
            && refused
                .stderr
                .contains("drops the version v1, which is stored")
            && site.writes() == writes,
        "{refused:?}"
    );

    site.change(COMPONENT, "chart:", "crds: skip\nchart:");
    site.write(part, &crd("Nut", &[]));
    site.kedge("apply --yes").succeed();
    site.change(CLUSTER, "[hello]", "[]");
    site.kedge("apply --yes --allow-destroy").succeed();
    let crds = ["widgets", "gadgets", "parts", "bolts", "nuts"];
    assert_eq!(
        crds.map(|plural| stands(&site, &format!("crd/{plural}.example.com"))),
        [true, true, true, true, false]
    );
}

#[test]
#[ignore = "interop"]
fn they_follow_the_chart_with_helm_4() {
    they_follow_the_chart("helm");
}

#[test]
#[ignore = "interop"]
fn they_follow_the_chart_with_helm_3() {
    they_follow_the_chart("helm3");
}

#[test]
#[ignore = "interop"]
fn a_client_side_release_stays_so_and_the_crds_that_helm_left_behind_are_planned() {
    let site = site_of(1, "helm");
    site.change(CLUSTER, "[hello]", "[]");
    let site = site.built();
    // Server-side, Kubernetes refuses a null.
    chart(&site, &widget("size: small, colour: null"));
    site.write(WIDGETS, &crd("Widget", &["size", "colour", "old"]));
    site.real("helm3 -n hello install hello site/charts/db --create-namespace")
        .succeed();
    site.change(CLUSTER, "components: []", "components: [hello]");
    site.change(COMPONENT, "chart:", "crds: install\nchart:");
    site.write(WIDGETS, &crd("Widget", &["size", "colour", "new"]));
    approve(&site, &held(&site, "plan"));
    assert_eq!(releases(&site), ["db-1.0.0 2 deployed"]);
    assert_eq!(fields(&site, "widgets"), ["colour", "old", "size"]);
    assert_eq!(
        site.kedge("plan").run().stderr.matches("warning").count(),
        0
    );

    site.change(COMPONENT, "crds: install\n", "");
    let planned: Value = serde_json::from_str(&site.kedge("plan --json").run().stdout).unwrap();
    let change = &planned["changes"][0];
    assert_eq!(
        json!([change["action"], change["impact"]]),
        json!(["update", "disruptive"])
    );
    site.kedge("apply --yes").succeed();
    assert_eq!(fields(&site, "widgets"), ["colour", "new", "size"]);

    let broken =
        "---\n{apiVersion: v1, kind: Service, metadata: {name: db}, spec: {ports: [{port: -1}]}}\n";
    chart(&site, &(widget("size: small, colour: null") + broken));
    let failed = site.kedge("apply --yes").run();
    assert!(
        failed.stderr.contains("is rolled back to revision 2"),
        "{failed:?}"
    );
    assert_eq!(releases(&site), ["db-1.0.0 4 deployed"]);
}
