//! Large inputs of any size, for the cost tests and the benchmarks.

use crate::in_memory::InMemory;

pub type Grow = fn(&mut InMemory, usize);

/// What grows, and how a site is given so many.
pub const KINDS: [(&str, Grow); 3] = [
    ("patch documents", patch_documents),
    ("objects", objects),
    ("values", values),
];

fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(line).collect()
}

fn patch_all(site: &mut InMemory, name: &str, text: String) {
    site.files.insert(format!("talos/{name}"), text);
    site.replace(
        "[talos/resolver.yaml",
        &format!("[talos/resolver.yaml, talos/{name}"),
    );
}

fn patch_documents(site: &mut InMemory, count: usize) {
    let document = |number| {
        format!(
            "---\napiVersion: v1alpha1\nkind: ExtensionServiceConfig\nname: service-{number}\nenvironment: [A=b]\n"
        )
    };
    patch_all(site, "documents.yaml", lines(count, document));
}

fn component(site: &mut InMemory, files: &[(&str, String)]) {
    for (name, text) in files {
        site.files.insert(format!("k8s/big/{name}"), text.clone());
    }
    site.replace("policy:\n", "components: [big]\npolicy:\n");
}

fn objects(site: &mut InMemory, count: usize) {
    let object = |number| {
        format!(
            "---\napiVersion: v1\nkind: ConfigMap\nmetadata: {{name: object-{number}}}\ndata: {{a: b}}\n"
        )
    };
    let listing = "manifests: {before: [k8s/big/objects.yaml]}\n";
    component(
        site,
        &[
            ("component.yaml", listing.into()),
            ("objects.yaml", lines(count, object)),
        ],
    );
}

/// Of a chart in Git that makes an object of each.
fn values(site: &mut InMemory, count: usize) {
    let template = "{{- range .Values.names }}\n---\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: {{ . }} }\ndata: {a: b}\n{{- end }}\n";
    let values = "names:\n".to_owned() + &lines(count, |number| format!("- object-{number}\n"));
    let files = [
        ("component.yaml", "chart: k8s/big/chart\n".into()),
        (
            "chart/Chart.yaml",
            "apiVersion: v2\nname: big\nversion: 1.0.0\n".into(),
        ),
        ("chart/templates/objects.yaml", template.into()),
        ("values.yaml", values),
    ];
    component(site, &files);
}

/// For every node, of which each also gets a config of its own.
pub fn shared_patch(site: &mut InMemory, bytes: usize) {
    let file = |number| {
        let content = "x".repeat(bytes / 100);
        format!(
            "  - {{path: /var/file-{number}, op: create, permissions: 0o644, content: {content}}}\n"
        )
    };
    patch_all(
        site,
        "large.yaml",
        "machine:\n  files:\n".to_owned() + &lines(100, file),
    );
    let own = "apiVersion: v1alpha1\nkind: ExtensionServiceConfig\nname: own\nenvironment: ['NODE=${kedge:node.name}']\n";
    patch_all(site, "own.yaml", own.into());
}
