//! Values and manifests.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use kedge_base::yaml::{self, Flavor};
use kedge_model::Mismatch;
use serde_json::Value;
use tempfile::TempDir;

use super::yaml_maker::YamlMaker;
use super::{assert_agreement, seeded};
use crate::interop::components::{releases, site_with};
use crate::process::CLUSTER;
use crate::support::programs::{Run, program};

const CHART: &str = "apiVersion: v2\nname: probe\nversion: 1.0.0\n";

fn write(home: &Path, name: &str, text: &str) {
    let path = home.join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, text).unwrap();
}

/// A chart that prints what this expression gives, as JSON.
fn chart(preamble: &str, expression: &str) -> TempDir {
    let home = TempDir::new().unwrap();
    write(home.path(), "chart/Chart.yaml", CHART);
    let template = format!("{preamble}\nshown: {{{{ toJson {expression} | b64enc }}}}\n");
    write(home.path(), "chart/templates/shown.yaml", &template);
    home
}

/// None if helm refuses.
fn shown(helm: &str, home: &Path, values: &str) -> Option<Value> {
    write(home, "values.yaml", values);
    let arguments = ["template", "chart", "--values=values.yaml"];
    let printed = program(helm, home).args(arguments).run().stdout;
    let json = BASE64_STANDARD.decode(printed.split_once("shown: ")?.1.trim());
    Some(serde_json::from_slice(&json.unwrap()).unwrap())
}

fn differs(ours: &Value, theirs: &Value) -> bool {
    !Mismatch::between(ours, theirs).is_empty()
}

#[test]
#[ignore = "interop"]
fn a_chart_gets_the_values_that_helm_would_give_it() {
    const CASES: usize = 60;
    let mut maker = YamlMaker(seeded());
    let home = chart("", ".Values");
    let (mut cases, mut disagreements) = (Vec::new(), Vec::new());
    for _ in 0..CASES {
        let text = format!("case:\n{}", maker.document(2));
        let text = maker.saved(text);
        let theirs = shown("helm", home.path(), &text);
        match (yaml::documents_with(&text, Flavor::Kubernetes), theirs) {
            (Ok(ours), Some(theirs)) => cases.push((text, ours[0].expose_json(), theirs)),
            (Err(problem), Some(_)) if problem.message.ends_with("twice") => {}
            (Err(_), None) => {}
            (ours, _) => disagreements.push(format!("only one refuses: {:?}\n{text}", ours.err())),
        }
    }
    // Written again, as kedge hands them over.
    let all = serde_json::json!({"all": Vec::from_iter(cases.iter().map(|case| &case.1))});
    for helm in ["helm", "helm3"] {
        let given = shown(helm, home.path(), &yaml::to_text(&[all.clone().into()])).unwrap();
        for (index, (text, _, theirs)) in cases.iter().enumerate() {
            let ours = &given["all"][index];
            if differs(ours, theirs) {
                disagreements.push(format!("{text}\nkedge: {ours}\nhelm:  {theirs}"));
            }
        }
    }
    assert_agreement(&disagreements, cases.len(), CASES);
}

/// `fromYaml` is the parser that helm applies a manifest with.
#[test]
#[ignore = "interop"]
fn whatever_helm_reads_in_a_manifest_kedge_reads_alike() {
    const CASES: usize = 1500;
    let mut maker = YamlMaker(seeded());
    let texts = Vec::from_iter((0..CASES).map(|_| maker.document(0)));
    let read_all = "{{ $all := list }}\
        {{ range .Values.texts }}{{ $all = append $all (fromYaml .) }}{{ end }}";
    let home = chart(read_all, "$all");
    let values = serde_json::json!({"texts": texts}).to_string();
    let all = shown("helm", home.path(), &values).unwrap();
    let (mut compared, mut disagreements) = (0, Vec::new());
    for (text, theirs) in texts.iter().zip(all.as_array().unwrap()) {
        if theirs.get("Error").is_some() {
            continue;
        }
        compared += 1;
        let ours = yaml::documents_with(text, Flavor::Rendered).map(|it| it[0].expose_json());
        if !ours.as_ref().is_ok_and(|ours| !differs(ours, theirs)) {
            disagreements.push(format!("{text}\nkedge: {ours:?}\nhelm:  {theirs}"));
        }
    }
    assert_agreement(&disagreements, compared, CASES);
}

#[test]
#[ignore = "interop"]
fn a_release_that_only_go_can_parse_is_installed_and_watched() {
    let site = site_with("helm");
    let manifest = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: probe}#\n\
        data:\n  0644: \"it\\'s\"# note\n  a: own\n  <<: {a: merged}\n";
    site.write("charts/probe/Chart.yaml", CHART);
    site.write("charts/probe/templates/a.yaml", manifest);
    site.write("k8s/probe/component.yaml", "chart: charts/probe\n");
    site.change(CLUSTER, "[hello]", "[probe]");
    site.kedge("apply --yes").succeed();
    assert_eq!(releases(&site), ["probe-1.0.0 1 deployed"]);
    site.kedge("plan").succeed();

    site.real("kubectl -n probe delete configmap probe")
        .succeed();
    site.kedge("apply --yes").succeed();
    let data = site
        .real("kubectl -n probe get configmap probe -o jsonpath={.data}")
        .succeed();
    assert_eq!(data, r#"{"420":"it's","a":"merged"}"#);
}
