//! No spelling of a secret comes back through helm or the API server.

use super::consent::{chart, claim, held, lost};
use super::{COMPONENT, VALUES, site_with};
use crate::process::{Site, files_under};
use crate::support::programs::Run;

const SEALED: &str = "k8s/hello/values.sops.yaml";
const PASSWORD: &str = "Xq7ZebraQuartz91Kv";

/// All that a command prints.
fn told(site: &Site, command: &str) -> String {
    let ran = site.kedge(command).run();
    let text = ran.stdout + &ran.stderr;
    assert_clean(&text, command);
    text
}

fn assert_clean(text: &str, place: &str) {
    let text = text.to_lowercase();
    // The third is the start of its base64.
    for part in ["xq7zebra", "quartz91", "whe3wmvicm"] {
        assert!(!text.contains(part), "{part} is in {place}: {text}");
    }
}

fn assert_nothing_stored(site: &Site) {
    assert_clean(
        &site
            .real("kubectl -n kube-system get cm -l kedge/component -o json")
            .succeed(),
        "the marks",
    );
    // kubectl's and helm's own caches are the test's.
    for (place, text) in files_under(site.home())
        .iter()
        .filter(|(place, _)| !place.contains("/.kube/"))
    {
        assert_clean(text, place);
    }
}

fn errors_give_their_place_and_kind(helm: &str) {
    let site = site_with(helm);
    let sign = "{apiVersion: v1, kind: ConfigMap, metadata: {name: sign}}\n";
    chart(&site, sign);
    site.seal(SEALED, &format!("password: {PASSWORD}\n"));
    let site = site.built();
    let service = "---\napiVersion: v1\nkind: Service\nmetadata: {name: db}\n\
        spec: {type: {{ .Values.password | b64enc }}, ports: [{port: 80}]}\n";
    for (template, words) in [
        (
            "{{ fail (lower .Values.password) }}",
            "`fail` or `required` stops it, at db/templates/all.yaml:2",
        ),
        (
            "{{ tpl (printf \"{{ %s }}\" (trunc 9 .Values.password)) . }}",
            "at db/templates/all.yaml:2",
        ),
        (
            "{{ .Values.image.name }}",
            "not set, at db/templates/all.yaml:2, .Values.image.name",
        ),
        (
            "---\nkind: *{{ upper .Values.password }}",
            "invalid YAML, at db/templates/all.yaml",
        ),
        (service, "an object is invalid, at Service/db, spec.type"),
    ] {
        chart(&site, &format!("{sign}{template}\n"));
        let text = told(&site, "apply --yes");
        assert!(
            text.contains(words) && text.contains("to see the whole error"),
            "{template}: {text}"
        );
    }
    assert_nothing_stored(&site);
}

#[test]
#[ignore = "interop"]
fn errors_give_their_place_and_kind_but_no_secret_with_helm_4() {
    errors_give_their_place_and_kind("helm");
}

#[test]
#[ignore = "interop"]
fn errors_give_their_place_and_kind_but_no_secret_with_helm_3() {
    errors_give_their_place_and_kind("helm3");
}

#[test]
#[ignore = "interop"]
fn names_and_keys_made_from_a_secret_stay_hidden_after_git_drops_it() {
    let site = site_with("helm");
    let sign = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: sign}\n\
        data: { {{ .Values.password | trunc 9 }}: a, text: {{ .Values.password | upper }} }\n";
    chart(
        &site,
        &[sign, &claim("name: data-{{ lower .Values.password }}")].concat(),
    );
    site.seal(SEALED, &format!("password: {PASSWORD}\npin: 73519046\n"));
    let site = site.built();
    let edit = |key: &str, value: &str| {
        site.real(&format!(
            r#"kubectl -n hello patch cm/sign -p {{"data":{{"{key}":"{value}"}}}}"#
        ))
        .succeed();
    };
    edit(&PASSWORD[..9], "b");
    assert!(told(&site, "apply --yes").contains("ConfigMap/sign data.(redacted): (redacted)"));

    std::fs::remove_file(site.path(SEALED)).unwrap();
    site.write(VALUES, "password: open\n");
    told(&site, "plan --markdown");
    assert_eq!(
        lost(&held(&site, "plan")),
        ["PersistentVolumeClaim/(redacted) from db/templates/all.yaml"]
    );
    told(&site, "apply --yes --allow-destroy");
    site.kedge("plan").succeed();

    // As when a person goes back to an old ReplicaSet, or an old revision.
    edit("text", PASSWORD);
    assert!(told(&site, "apply --yes").contains("ConfigMap/sign data.text: (redacted)"));
    site.real("helm -n hello rollback hello 1").succeed();
    assert!(told(&site, "plan").contains("values.pin: (redacted)"));
    assert_nothing_stored(&site);
}

#[test]
#[ignore = "interop"]
fn a_dropped_secret_stays_hidden_when_the_mark_is_lost_too() {
    let site = site_with("helm");
    site.seal(SEALED, &format!("message: {PASSWORD}\n"));
    let site = site.built();
    site.real("kubectl -n kube-system delete cm/kedge-component-hello")
        .succeed();
    std::fs::remove_file(site.path(SEALED)).unwrap();
    // The new mark is written with the Secret, and the release stays as it is.
    site.write(
        COMPONENT,
        "chart: charts/db\nsecrets: {login: {data: {user: db}}}\n",
    );
    site.write(
        "charts/db/Chart.yaml",
        "apiVersion: v2\nname: db\nversion: 1.0.0\n",
    );
    site.write("charts/db/templates/all.yaml", "{{ fail \"broken\" }}\n");
    told(&site, "apply --yes");
    site.real("kubectl -n kube-system get cm/kedge-component-hello")
        .succeed();
    assert!(told(&site, "plan").contains("values.message: (redacted)"));
    assert_nothing_stored(&site);
}
