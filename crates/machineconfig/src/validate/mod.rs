//! The mistakes that a node would refuse and that can be found without one.

mod node_restriction;
mod required;
mod values;

pub use node_restriction::refused_by_kubernetes;

use super::compatibility::{OLDEST_KNOWN, kubernetes_range};
use super::document::{self, Id, LEGACY, text_at};
use super::render::legacy_vips;
use super::{Feature, Inputs, Patch, schema};
use kedge_base::problem::{Problem, Problems};
use kedge_base::yaml::Node;
use kedge_base::{Minor, Role};

const FOR_CONTROL_PLANES: &str = "list the patch under `patches.controlplane`";

pub fn versions(inputs: &Inputs) -> Result<(), Problem> {
    let talos = inputs.talos.minor();
    let kubernetes = inputs.kubernetes.minor();
    let contract = inputs.contract;
    if talos < OLDEST_KNOWN {
        return Err(Problem::new(format!("Talos {talos} is too old"))
            .hint(format!("kedge needs {OLDEST_KNOWN} or newer")));
    }
    if contract > talos {
        let problem = Problem::new(format!(
            "Talos {talos} cannot read configs of contract {contract}"
        ));
        return Err(problem.hint("upgrade Talos first, and raise the contract afterwards"));
    }
    match kubernetes_range(talos).filter(|range| !range.contains(&kubernetes)) {
        Some(range) => Err(Problem::new(format!(
            "Talos {talos} does not support Kubernetes {kubernetes}"
        ))
        .hint(format!(
            "it runs Kubernetes {} to {}",
            range.start(),
            range.end()
        ))),
        None => Ok(()),
    }
}

pub fn config(documents: &[Node], inputs: &Inputs, patches: &[Patch]) -> Result<(), Problems> {
    let Some(legacy) = document::find(documents, LEGACY) else {
        return Err(Problem::new("the config has no document with `machine` and `cluster`").into());
    };
    let mut check = Check {
        legacy,
        patches,
        problems: Vec::new(),
    };
    check.legacy_document(inputs.role, inputs.talos.minor());
    if inputs.role == Role::Worker {
        check.worker(documents);
    }
    check
        .problems
        .extend(required::missing(documents, inputs.role, patches));
    for document in documents {
        check.conflicts(document);
        check.own_rules(document);
        for (place, rule) in values::broken(document) {
            check.report(
                Problem::new(format!("`{place}` must {}", rule.requirement)),
                &[(document, &document::split(place).1)],
            );
        }
    }
    if check.problems.is_empty() {
        Ok(())
    } else {
        Err(Problems(check.problems))
    }
}

struct Check<'a> {
    legacy: &'a Node,
    patches: &'a [Patch],
    problems: Vec<Problem>,
}

impl Check<'_> {
    /// Blames the last patch that writes the first of these places that any patch writes.
    fn report(&mut self, problem: Problem, suspects: &[(&Node, &[&str])]) {
        let place = suspects.iter().find_map(|(document, path)| {
            let id = Id::of(document);
            self.patches
                .iter()
                .rev()
                .find_map(|patch| patch.place_of(&id, path))
        });
        let problem = match place {
            Some((file, line)) => problem.in_file(file).at_line(line),
            None => problem,
        };
        if !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }

    fn refuse(&mut self, place: &str, why: &str, hint: &str) {
        self.report(
            Problem::new(format!("`{place}` {why}")).hint(hint),
            &[(self.legacy, &document::split(place).1)],
        );
    }

    fn legacy_document(&mut self, role: Role, talos: Minor) {
        let legacy = self.legacy;
        let at = |place: &str| {
            legacy
                .at(&document::split(place).1)
                .filter(|node| !node.is_null())
        };
        let text = |place: &str| at(place).and_then(Node::as_text);
        if text("machine.type") != Some(&role.to_string()) {
            self.refuse(
                "machine.type",
                &format!("must be {role}, the node's role"),
                "set the role in the cluster's file",
            );
        }
        if text("persist") == Some("false") {
            self.refuse("persist", "cannot be turned off", "remove it");
        }
        if at("machine.install").is_some()
            && at("machine.install.disk")
                .or(at("machine.install.diskSelector"))
                .is_none()
        {
            self.refuse(
                "machine.install",
                "names no disk",
                "set `disk` or `diskSelector`",
            );
        }
        if at("machine.install.extraKernelArgs").is_some()
            && text("machine.install.grubUseUKICmdline") == Some("true")
        {
            let hint = "put the arguments in the schematic, or set `grubUseUKICmdline: false`";
            self.refuse(
                "machine.install.extraKernelArgs",
                "cannot be used with `grubUseUKICmdline`",
                hint,
            );
        }
        if Feature::HostDnsValidation.is_in(talos)
            && text("machine.features.hostDNS.forwardKubeDNSToHost") == Some("true")
            && text("machine.features.hostDNS.enabled") != Some("true")
        {
            self.refuse(
                "machine.features.hostDNS",
                "forwards to a host DNS that is off",
                "set `forwardKubeDNSToHost: false` too",
            );
        }
    }

    fn worker(&mut self, documents: &[Node]) {
        let why = "is only allowed on control planes";
        if legacy_vips(documents).next().is_some() {
            let places = [
                "machine.network.interfaces.vip",
                "machine.network.interfaces.vlans.vip",
            ]
            .map(|place| document::split(place).1);
            let problem = Problem::new(format!("a `vip` {why}")).hint(FOR_CONTROL_PLANES);
            self.report(
                problem,
                &places.each_ref().map(|path| (self.legacy, path.as_slice())),
            );
        }
        for place in ["cluster.etcd", "machine.ca.key", "cluster.ca.key"] {
            if document::lookup(documents, place).is_some_and(|node| node.as_text() != Some("")) {
                self.refuse(place, why, FOR_CONTROL_PLANES);
            }
        }
        let access = "machine.features.kubernetesTalosAPIAccess.enabled";
        if document::lookup(documents, access).and_then(Node::as_text) == Some("true") {
            self.refuse(access, why, FOR_CONTROL_PLANES);
        }
        for document in documents {
            if let Some(kind) =
                schema::kind(document::kind_of(document)).filter(|kind| kind.control_plane_only)
            {
                self.report(
                    Problem::new(format!("`{}` {why}", kind.name)).hint(FOR_CONTROL_PLANES),
                    &[(document, &["kind"])],
                );
            }
        }
    }

    fn conflicts(&mut self, document: &Node) {
        let Some(kind) = schema::kind(document::kind_of(document)) else {
            return;
        };
        let mut clashes: Vec<&[&str]> = Vec::new();
        for conflict in kind
            .conflicts
            .iter()
            .filter(|conflict| conflict.with.is_none_or(|key| document.get(key).is_some()))
        {
            let value = self
                .legacy
                .at(&conflict.legacy)
                .filter(|node| !node.is_null());
            if value.is_some_and(|value| {
                conflict
                    .only
                    .is_none_or(|only| value.as_text() == Some(only))
            }) {
                clashes.push(&conflict.legacy);
            }
        }
        let volume = text_at(document, &["name"])
            .unwrap_or_default()
            .to_lowercase();
        let encryption = ["machine", "systemDiskEncryption", &volume];
        if kind.name == "VolumeConfig"
            && document
                .get("encryption")
                .and(self.legacy.at(&encryption))
                .is_some()
        {
            clashes.push(&encryption);
        }
        for path in clashes {
            let field = path.join(".");
            let name = kind.name;
            let is_patched = self
                .patches
                .iter()
                .any(|patch| patch.place_of(&Id::of(self.legacy), path).is_some());
            let hint = if is_patched {
                format!("move the setting into the `{name}` document")
            } else {
                format!("use `{field}` instead, or remove it with `$patch: delete`")
            };
            let problem =
                Problem::new(format!("`{field}` conflicts with the `{name}` document")).hint(hint);
            self.report(problem, &[(self.legacy, path), (document, &["kind"])]);
        }
    }

    fn own_rules(&mut self, document: &Node) {
        let name = document::kind_of(document);
        let text = |place: &str| text_at(document, &document::split(place).1);
        let repeat = "set it in the last patch to this document: Talos's merge clears it when a patch leaves it out";
        let mut faults = Vec::new();
        if document.get("name").is_some() && text("name").is_none() {
            faults.push(("needs a `name`", "add one"));
        }
        let volume_type = match name {
            "UserVolumeConfig" => text("volumeType").unwrap_or("partition"),
            "RawVolumeConfig" | "SwapVolumeConfig" => "partition",
            "UnattendedInstallConfig" => "disk",
            _ => "",
        };
        if matches!(volume_type, "partition" | "disk")
            && text("provisioning.diskSelector.match").is_none()
        {
            faults.push(("needs `provisioning.diskSelector.match`", repeat));
        }
        if volume_type == "partition"
            && text("provisioning.minSize")
                .or(text("provisioning.maxSize"))
                .is_none()
        {
            faults.push(("needs `provisioning.minSize` or `maxSize`", repeat));
        }
        match (name, text("hostname"), text("auto")) {
            ("HostnameConfig", Some(_), Some(auto)) if auto != "off" => {
                faults.push(("sets both `hostname` and `auto`", "add `auto: \"off\"`"));
            }
            ("HostnameConfig", None, None) => faults.push((
                "sets neither `hostname` nor `auto`",
                "delete the whole document",
            )),
            ("Layer2VIPConfig", ..) if text("link").is_none() => {
                faults.push(("needs a `link`", "add `link: eth0`"))
            }
            _ => {}
        }
        for (fault, hint) in faults {
            self.report(
                Problem::new(format!("`{name}` {fault}")).hint(hint),
                &[(document, &["kind"])],
            );
        }
    }
}
