//! A file means what it means to the program that it was written for. `interop::files` asks them.

use kedge_base::yaml::{self, Flavor, Node};
use serde_json::{Value, json};

use crate::support::secrets::Vault;

#[track_caller]
fn read(text: &str, flavor: Flavor) -> Value {
    let documents = yaml::documents_with(text, flavor).unwrap();
    documents.iter().map(Node::expose_json).collect()
}

#[test]
fn what_go_accepts_and_the_standard_does_not_is_read_as_go_reads_it() {
    for (text, meaning) in [
        ("a: \"x\"# note\nb: [y1]#\n", json!({"a": "x", "b": ["y1"]})),
        ("a: |# note\n  x\n", json!({"a": "x\n"})),
        (r#"a: "it\'s \\'""#, json!({"a": r"it's \'"})),
        ("a: [sh, -]\n", json!({"a": ["sh", "-"]})),
        ("a: [http:, ?b]\n", json!({"a": ["http:", {"b": null}]})),
        ("a: &k b\n*k: c\n", json!({"a": "b", "b": "c"})),
        (
            "a: {\n\t\"b\": [\n\t\t1\n\t]\n }\n",
            json!({"a": {"b": [1]}}),
        ),
        ("a:\n|\n  x\n", json!({"a": "x\n"})),
        ("a: |\n    \n  # note\nb: 1\n", json!({"a": "", "b": 1})),
        ("a: 1\u{85}b: 2\n", json!({"a": 1, "b": 2})),
    ] {
        for flavor in [Flavor::Talos, Flavor::Kubernetes, Flavor::Rendered] {
            assert_eq!(read(text, flavor), json!([meaning]), "{text:?} {flavor:?}");
        }
    }
}

#[test]
fn a_rendered_document_ends_where_helm_stops_reading() {
    let text = "  a: 1\nb: 2\n---\nc: 1\nc: 2\n...\nd: 3\n---\ne: !pass,word\n";
    let documents = json!([{"a": 1}, {"c": 2}, {"e": ""}]);
    assert_eq!(read(text, Flavor::Rendered), documents);
}

#[test]
fn in_values_a_merge_key_overrides_the_keys_above_it() {
    let text = "a: &a {p: 1, q: 1}\nb: {p: 2, <<: [*a, {q: 5, r: 5}], <<: {s: 6}, r: 2, '<<': 7}\n";
    assert_eq!(
        read(text, Flavor::Kubernetes)[0]["b"],
        json!({"p": 1, "q": 1, "r": 2, "s": 6, "<<": 7})
    );
    let text = "b: {p: 2, <<: {p: 1}}\n";
    assert_eq!(read(text, Flavor::Talos), json!([{"b": {"p": 2}}]));

    let vault = Vault::new();
    let documents = yaml::documents_with(text, Flavor::Sops).unwrap();
    let recipients = vault.keys.recipients();
    let file = kedge_sops::encrypt_yaml(&documents, &recipients, chrono::Utc::now()).unwrap();
    let opened =
        kedge_sops::documents_as("a.yaml", file.as_bytes(), &vault.keys, Flavor::Kubernetes);
    assert_eq!(opened.unwrap()[0].expose_json(), json!({"b": {"p": 1}}));
}

#[test]
fn in_values_keys_are_typed_and_tags_count() {
    let text = "{0644: a, 0x10: b, 1.10: c, 1e6: d, on: e, '007': !own 5, bin: !!binary aGk=}";
    let values = json!({"420": "a", "16": "b", "1.1": "c", "1e+06": "d", "true": "e", "007": "5", "bin": "hi"});
    assert_eq!(read(text, Flavor::Kubernetes), json!([values]));
}

#[test]
fn only_talos_adds_no_line_break_to_a_block_that_ends_the_file() {
    assert_eq!(read("a: |\n  x", Flavor::Talos), json!([{"a": "x"}]));
    assert_eq!(read("a: |\n  x", Flavor::Kubernetes), json!([{"a": "x\n"}]));
}

#[test]
fn what_would_be_misread_is_refused_with_its_cause() {
    for (text, cause) in [
        ("a: 1\nb: .inf", "line 2: has `.inf` or `.nan`"),
        ("~: 1", "line 1: has a key that is not text"),
        (
            "a: !!int x",
            "line 1: has a value that does not fit its tag",
        ),
        (
            "a: !!binary '?'",
            "line 1: has a `!!binary` value that is not",
        ),
        ("1: a\n0x1: b", "line 2: has the key `1` twice"),
        ("a: 1\n...\nb: 2", "line 3: has text after `...`"),
        ("a: 1\nb: x\u{2028}", "line 2: has a Unicode line"),
        ("a:\n\tb: 1", "line 2: is not valid YAML"),
    ] {
        let refusal = yaml::documents_with(text, Flavor::Kubernetes).unwrap_err();
        assert!(refusal.headline().starts_with(cause), "{refusal}");
    }
}
