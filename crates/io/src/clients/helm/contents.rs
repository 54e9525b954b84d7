//! The objects that a chart was rendered to.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use kedge_base::yaml::{self, Flavor};
use kedge_model::{Contents, Manifest, ReleaseName, Vocabulary};

/// Helm writes this, and the template's path, before each document.
const SOURCE: &str = "\n---\n# Source: ";

/// From a release as helm stores it, or prints it after a dry run.
pub fn of_release(release: &Value, name: ReleaseName) -> Result<Contents, String> {
    let mut vocabulary = Vocabulary::default();
    vocabulary.add(text(&release["chart"]["metadata"]["name"]));
    for template in items(&release["chart"]["templates"]) {
        vocabulary.add(&String::from_utf8_lossy(
            &BASE64_STANDARD
                .decode(text(&template["data"]))
                .unwrap_or_default(),
        ));
    }
    let document = |hook: &Value| {
        format!(
            "{SOURCE}{}\n{}",
            text(&hook["path"]),
            text(&hook["manifest"])
        )
    };
    let hooks = objects(
        &items(&release["hooks"]).map(document).collect::<String>(),
        name.namespace,
        &mut vocabulary,
    );
    let manifests = objects(text(&release["manifest"]), name.namespace, &mut vocabulary)?;
    Ok(Contents {
        manifests: owned(manifests, name),
        hooks: hooks.ok(),
        vocabulary: vocabulary.into(),
    })
}

/// From what `helm template` prints.
pub fn of_text(rendered: &str, name: ReleaseName) -> Result<Contents, String> {
    let mut vocabulary = Vocabulary::default();
    let all = objects(rendered, name.namespace, &mut vocabulary)?;
    let (hooks, manifests) = all
        .into_iter()
        .partition(|manifest| manifest.annotation("helm.sh/hook").is_some());
    Ok(Contents {
        manifests: owned(manifests, name),
        hooks: Some(hooks),
        vocabulary: vocabulary.into(),
    })
}

/// In their order. Notes the template of each.
pub fn objects(
    rendered: &str,
    namespace: &str,
    vocabulary: &mut Vocabulary,
) -> Result<Vec<Manifest>, String> {
    let mut all = Vec::new();
    for part in format!("\n{rendered}").split(SOURCE) {
        let (template, body) = part.split_once('\n').unwrap_or((part, ""));
        let documents = yaml::documents_with(&format!("{body}\n"), Flavor::Rendered)
            .map_err(|problem| format!("the release's manifest {}", problem.message))?;
        // What has no name, as with `generateName`, cannot be looked up.
        let named = documents
            .iter()
            .filter_map(|document| Manifest::all_in(document.expose_json(), namespace).ok());
        for manifest in named.flatten() {
            vocabulary.add_template(template, &manifest.id);
            all.push(manifest);
        }
    }
    Ok(all)
}

/// With the label and annotations that helm adds as it applies them.
fn owned(manifests: Vec<Manifest>, ReleaseName { namespace, name }: ReleaseName) -> Vec<Manifest> {
    let ownership = json!({"metadata": {
        "labels": {"app.kubernetes.io/managed-by": "Helm"},
        "annotations": {"meta.helm.sh/release-name": name, "meta.helm.sh/release-namespace": namespace},
    }});
    let owned = |manifest: Manifest| {
        let mut body = Value::clone(&manifest.body);
        json_patch::merge(&mut body, &ownership);
        Manifest {
            body: body.into(),
            ..manifest
        }
    };
    manifests.into_iter().map(owned).collect()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
