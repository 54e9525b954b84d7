//! Generated patches, merged by kedge and by Talos.

use kedge_base::yaml;
use kedge_machineconfig::{Patch, merge_like_talosctl};
use kedge_model::{Minor, Role};
use serde_json::{Value, json};

use super::Talosctl;
use super::patch_maker::PatchMaker;
use crate::support::configs::{config, parsed, shown, text};
use crate::support::programs::Run;

pub fn file(documents: &[Value]) -> String {
    documents
        .iter()
        .map(|document| format!("---\n{document}\n"))
        .collect()
}

/// The paths at which two values differ.
pub fn disagreements(path: &str, ours: &Value, theirs: &Value) -> Vec<String> {
    match (ours, theirs) {
        _ if ours == theirs => Vec::new(),
        // From 1.13 Talos writes an empty argument as null, and reads both alike.
        (_, Value::Null) if ours == "" && path.contains(".extraArgs.") => Vec::new(),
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
            "{path}: kedge has {:.300}, Talos {:.300}",
            ours.to_string(),
            theirs.to_string()
        )],
    }
}

#[test]
#[ignore = "interop"]
fn generated_patches_merge_as_with_talosctl() {
    let talosctl = Talosctl::with_new_secrets();
    assert_merges_agree(12, 400, |base, patches| {
        talosctl.write("base.yaml", base);
        let mut command = talosctl.command("machineconfig patch base.yaml");
        for (number, patch) in patches.iter().enumerate() {
            talosctl.write(&format!("{number}.yaml"), patch);
            command.arg(format!("--patch=@{number}.yaml"));
        }
        let ran = command.run();
        if ran.code == Some(0) {
            Ok(ran.stdout)
        } else {
            Err(ran.stderr)
        }
    });
}

/// Refusals that are slips in Talos's library. kedge does what the patch asks.
fn is_accident(talos: u64, refusal: &str) -> bool {
    // 1.14 has learnt to merge two prefixes.
    let merges_prefixes = talos == 13 && refusal.contains("merge field netip.Prefix.ip");
    let selects_a_certificate = refusal.contains("acceptedCAs.[0]': lookup failed");
    merges_prefixes || selects_a_certificate
}

/// How kedge's merge by a release's rules differs from Talos's result or refusal.
pub fn merge_disagreement(
    talos: u64,
    base: &str,
    patches: &[String],
    theirs: &Result<String, String>,
) -> Option<String> {
    let read: Result<Vec<_>, _> = patches
        .iter()
        .map(|patch| Patch::verbatim("patch", parsed(patch)))
        .collect();
    let ours = read.and_then(|patches| {
        merge_like_talosctl("base", parsed(base), &patches, Some(Minor::v1(talos)))
    });
    match (ours, theirs) {
        (Ok((ours, _)), Ok(theirs)) => {
            disagreements("", &shown(&yaml::to_text(&ours)), &shown(theirs))
                .into_iter()
                .next()
        }
        (Ok(_), Err(refusal)) if is_accident(talos, refusal) => None,
        // Talos 1.12 takes 1.5 for 1.
        (Err(problems), Ok(_))
            if talos == 12
                && problems.to_string().contains("a whole number")
                && patches.concat().contains(":1.5") =>
        {
            None
        }
        (Ok(_), Err(refusal)) => Some(format!("only Talos refuses: {refusal:.300}")),
        (Err(problems), Ok(_)) => Some(format!("only kedge refuses: {problems}")),
        (Err(_), Err(_)) => None,
    }
}

/// `merge` applies patches to a base as Talos does.
pub fn assert_merges_agree(
    talos: u64,
    cases: u64,
    mut merge: impl FnMut(&str, &[String]) -> Result<String, String>,
) {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (seed, cases) = (
        number("KEDGE_PATCH_SEED", 1),
        number("KEDGE_PATCH_CASES", cases),
    );
    let mut maker = PatchMaker::new(seed, talos);
    let kinds = maker.kinds.clone();
    let [single, several] =
        [11, talos].map(|contract| text(&config(contract, Role::ControlPlane, &[])));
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
        let theirs = merge(base, &patches);
        accepted += u64::from(theirs.is_ok());
        let found = merge_disagreement(talos, base, &patches, &theirs);
        failures.extend(found.map(|found| {
            format!(
                "case {case}, {kind}: {found}\n{:.300}",
                patches.last().unwrap()
            )
        }));
    }
    assert!(
        failures.is_empty(),
        "{} disagreements with 1.{talos}:\n{}",
        failures.len(),
        failures.join("\n")
    );
    assert!(
        accepted > cases / 2 && accepted < cases,
        "both accepted {accepted} of {cases}"
    );
}
