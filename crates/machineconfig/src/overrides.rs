//! Finds the patches' settings that kedge's own would override, so that none is dropped in silence.

use super::config::{INSTALL_KIND, INSTALLER_PLACES};
use super::document::{self, Id, LEGACY};
use super::kube_binary::split_image;
use super::render::CONTROL_PLANE_TAINT;
use super::{Inputs, KubeComponent, Patch};
use kedge_base::Version;
use kedge_base::problem::Problem;
use kedge_base::yaml::{Node, Value};

const INSTALLER_HINT: &str =
    "remove it: the installer follows from `schematic`, `talos.version` and `imageFactory`";

/// `patched` is the config as the patches left it, and `finished` has kedge's own settings too.
pub fn find(
    patched: &[Node],
    finished: &[Node],
    inputs: &Inputs,
    patches: &[Patch],
) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (document, after) in patched.iter().zip(finished) {
        let mut paths = Vec::new();
        changed_values(document, Some(after), &mut Vec::new(), &mut paths);
        problems.extend(
            paths
                .iter()
                .filter_map(|path| overridden(&Id::of(document), path, patches)),
        );
    }
    problems.extend(undone_deletion(patched, patches));
    problems.extend(
        KubeComponent::ALL
            .into_iter()
            .filter_map(|it| pinned_version(it, patched, inputs, patches)),
    );
    problems
}

/// The paths of the scalars that `after` has changed or lost. kedge only ever appends to a list.
fn changed_values<'a>(
    before: &'a Node,
    after: Option<&Node>,
    path: &mut Vec<&'a str>,
    found: &mut Vec<Vec<&'a str>>,
) {
    match &before.value {
        Value::Map(map) => {
            for (key, node) in map {
                path.push(key);
                changed_values(node, after.and_then(|after| after.get(key)), path, found);
                path.pop();
            }
        }
        Value::List(items) => {
            for (index, item) in items.iter().enumerate() {
                changed_values(
                    item,
                    after.and_then(|after| after.as_list()?.get(index)),
                    path,
                    found,
                );
            }
        }
        Value::Scalar(_) if after != Some(before) => found.push(path.clone()),
        Value::Scalar(_) => {}
    }
}

fn overridden(id: &Id, path: &[&str], patches: &[Patch]) -> Option<Problem> {
    let (file, line) = patches
        .iter()
        .rev()
        .find_map(|patch| patch.place_of(id, path))?;
    let hint = match path {
        [.., "image"] => INSTALLER_HINT,
        [.., "vip", "ip"] => {
            "put `network.vip` on another link in a patch, or give both the same address"
        }
        ["taints", CONTROL_PLANE_TAINT] => {
            "set `kubernetes.workloadsOnControlPlanes: false`, or remove the taint"
        }
        ["auto"] => "remove it, or set a `hostname`: bare metal is known by its name",
        _ => "remove it",
    };
    let message = format!(
        "kedge sets `{}` itself, and would override this patch",
        place(id.kind(), path)
    );
    Some(Problem::new(message).in_file(file).at_line(line).hint(hint))
}

/// kedge needs an installer image, and a section to hold it.
fn undone_deletion(patched: &[Node], patches: &[Patch]) -> Option<Problem> {
    if INSTALLER_PLACES
        .iter()
        .any(|place| document::lookup(patched, place).is_some())
    {
        return None;
    }
    let mut needed = Vec::from(INSTALLER_PLACES.map(document::split));
    needed.push((INSTALL_KIND, vec!["installer"]));
    if document::find(patched, INSTALL_KIND)
        .or(document::lookup(patched, "machine.install"))
        .is_none()
    {
        needed.extend([
            (INSTALL_KIND, Vec::new()),
            (LEGACY, vec!["machine", "install"]),
        ]);
    }
    needed.iter().find_map(|(kind, path)| {
        let (file, line) = patches
            .iter()
            .rev()
            .find_map(|patch| patch.deletion_of(kind, path))?;
        let message = format!(
            "kedge needs `{}` for upgrades, and would put it back",
            place(kind, path)
        );
        Some(
            Problem::new(message)
                .in_file(file)
                .at_line(line)
                .hint("remove this deletion"),
        )
    })
}

/// An upgrade keeps an image's repository, but moves its tag to `kubernetes.version`.
fn pinned_version(
    binary: KubeComponent,
    patched: &[Node],
    inputs: &Inputs,
    patches: &[Patch],
) -> Option<Problem> {
    binary.places("image").iter().find_map(|place| {
        let (_, tag, _) = split_image(document::lookup(patched, place)?.as_text()?);
        if tag.parse::<Version>().ok()? == inputs.kubernetes {
            return None;
        }
        let (kind, path) = document::split(place);
        let id = Id::of(document::find(patched, kind)?);
        let (file, line) = patches
            .iter()
            .rev()
            .find_map(|patch| patch.place_of(&id, &path))?;
        let message =
            format!("the tag of `{place}` is not `kubernetes.version`, which would override it");
        Some(
            Problem::new(message)
                .in_file(file)
                .at_line(line)
                .hint("write the tag as `${kedge:kubernetes.version}`"),
        )
    })
}

fn place(kind: &str, path: &[&str]) -> String {
    let kind = Some(kind).filter(|kind| *kind != LEGACY);
    kind.into_iter()
        .chain(path.iter().copied())
        .collect::<Vec<_>>()
        .join(".")
}
