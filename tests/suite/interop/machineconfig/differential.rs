//! Generated patches, merged by kedge and by talosctl.

use kedge_base::yaml;
use kedge_machineconfig::{Patch, merge_like_talosctl};
use kedge_model::{Minor, Role};
use serde_json::{Value, json};

use super::Talosctl;
use super::patch_maker::PatchMaker;
use crate::support::configs::{config, parsed, shown, text};
use crate::support::programs::Run;

fn file(documents: &[Value]) -> String {
    documents
        .iter()
        .map(|document| format!("---\n{document}\n"))
        .collect()
}

/// The paths at which two values differ.
fn disagreements(path: &str, ours: &Value, theirs: &Value) -> Vec<String> {
    match (ours, theirs) {
        _ if ours == theirs => Vec::new(),
        (Value::Object(a), Value::Object(b))
            if a.len() == b.len() && a.keys().all(|key| b.contains_key(key)) =>
        {
            a.keys()
                .flat_map(|key| disagreements(&format!("{path}.{key}"), &a[key], &b[key]))
                .collect()
        }
        (Value::Array(a), Value::Array(b)) if a.len() == b.len() => a
            .iter()
            .zip(b)
            .flat_map(|(a, b)| disagreements(&format!("{path}[]"), a, b))
            .collect(),
        _ => vec![format!(
            "{path}: kedge has {:.300}, talosctl {:.300}",
            ours.to_string(),
            theirs.to_string()
        )],
    }
}

#[test]
#[ignore = "interop"]
fn generated_patches_merge_as_with_talosctl() {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (seed, cases) = (
        number("KEDGE_PATCH_SEED", 1),
        number("KEDGE_PATCH_CASES", 400),
    );
    let talosctl = Talosctl::with_new_secrets();
    let mut maker = PatchMaker::new(seed);
    let kinds = maker.kinds.clone();
    let [single, several] =
        [11, 12].map(|contract| text(&config(contract, Role::ControlPlane, &[])));
    let (mut accepted, mut failures) = (0, Vec::new());
    for case in 0..cases as usize {
        let kind = if case % 3 == 0 {
            "v1alpha1"
        } else {
            &kinds[case / 3 % kinds.len()]
        };
        let first = maker.document(kind, 0.7);
        let (base, patches) = match case % 7 {
            0 | 1 => (
                &several,
                vec![file(&[first]), file(&[maker.document(kind, 0.5)])],
            ),
            2 => (
                &single,
                vec![
                    file(&[first, maker.document(&kinds[case % kinds.len()], 0.3)]),
                    file(&[maker.document(kind, 0.2)]),
                ],
            ),
            3 | 4 => (
                &several,
                vec![
                    file(std::slice::from_ref(&first)),
                    file(&[maker.deletion(&first)]),
                ],
            ),
            5 => (
                &single,
                vec![file(&[json!([maker.operation(&shown(&single)[0])])])],
            ),
            _ => {
                let mut spoilt = first.clone();
                maker.spoil(&mut spoilt);
                (&several, vec![file(&[first]), file(&[spoilt])])
            }
        };
        talosctl.write("base.yaml", base);
        let mut command = talosctl.command("machineconfig patch base.yaml");
        for (number, patch) in patches.iter().enumerate() {
            talosctl.write(&format!("{number}.yaml"), patch);
            command.arg(format!("--patch=@{number}.yaml"));
        }
        let theirs = command.run();
        let read: Result<Vec<_>, _> = patches
            .iter()
            .map(|patch| Patch::verbatim("patch", parsed(patch)))
            .collect();
        let ours = read.and_then(|patches| {
            merge_like_talosctl("base", parsed(base), &patches, Some(Minor::v1(12)))
        });
        let found = match (ours, theirs.code) {
            (Ok((ours, _)), Some(0)) => {
                accepted += 1;
                disagreements("", &shown(&yaml::to_text(&ours)), &shown(&theirs.stdout))
            }
            (Ok(_), _) => vec![format!("only talosctl refuses: {:.300}", theirs.stderr)],
            (Err(problems), Some(0)) => vec![format!("only kedge refuses: {problems}")],
            (Err(_), _) => Vec::new(),
        };
        failures.extend(found.first().map(|found| {
            format!(
                "case {case}, {kind}: {found}\n{:.300}",
                patches.last().unwrap()
            )
        }));
    }
    assert!(
        failures.is_empty(),
        "{} disagreements:\n{}",
        failures.len(),
        failures.join("\n")
    );
    assert!(
        accepted > cases / 2 && accepted < cases,
        "both accepted {accepted} of {cases}"
    );
}
