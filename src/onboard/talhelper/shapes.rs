//! The keys of a talconfig, and the shape of each one's value. A value of another shape would be
//! dropped unseen.

use kedge_base::problem::Problem;
use kedge_base::yaml::Node;
use kedge_machineconfig::schema::{Decoder, Dialect, Type};

#[derive(Clone, Copy)]
enum Shape {
    Text,
    Flag,
    List,
    Map,
    Interfaces,
    Nodes,
    /// What the nodes of a role share.
    Group,
    /// A map with these keys.
    Of(Table),
}

type Table = &'static [(Shape, &'static str)];

const CLUSTER: Table = &[
    (
        Shape::Text,
        "clusterName talosVersion kubernetesVersion endpoint domain",
    ),
    (
        Shape::Flag,
        "allowSchedulingOnMasters allowSchedulingOnControlPlanes",
    ),
    (
        Shape::List,
        "additionalMachineCertSans additionalApiServerCertSans clusterPodNets clusterSvcNets",
    ),
    (Shape::List, "inlineManifests patches"),
    (Shape::Map, "imageFactory"),
    (
        Shape::Of(&[
            (Shape::Text, "name"),
            (Shape::List, "urls"),
            (Shape::Map, "flannel"),
        ]),
        "cniConfig",
    ),
    (Shape::Group, "controlPlane worker"),
    (Shape::Nodes, "nodes"),
];
const NODE: Table = &[
    (
        Shape::Text,
        "hostname ipAddress installDisk talosImageURL filenameTmpl",
    ),
    (
        Shape::Flag,
        "controlPlane ignoreHostname disableSearchDomain noSchematicValidate",
    ),
    (
        Shape::Flag,
        "overridePatches overrideExtraManifests overrideMachineCertSANs",
    ),
    (
        Shape::List,
        "machineDisks machineFiles kernelModules nameservers extraManifests certSANs patches",
    ),
    (Shape::List, "extensionServices volumes userVolumes"),
    (
        Shape::Map,
        "installDiskSelector nodeLabels nodeAnnotations nodeTaints schematic",
    ),
    (
        Shape::Of(&[(Shape::Text, "defaultAction"), (Shape::List, "rules")]),
        "ingressFirewall",
    ),
    (Shape::Of(MACHINE), "machineSpec"),
    (Shape::Interfaces, "networkInterfaces"),
];
/// talhelper skips these in a group.
const NODE_ONLY: &str = "hostname ipAddress controlPlane installDisk installDiskSelector \
    ignoreHostname overridePatches overrideExtraManifests overrideMachineCertSANs";
const MACHINE: Table = &[
    (Shape::Text, "mode arch bootMethod imageSuffix"),
    (Shape::Flag, "secureboot useUKI"),
];

#[derive(Default)]
pub struct Findings {
    pub unknown: Vec<Problem>,
    pub invalid: Vec<Problem>,
}

/// Leaves each flag as `true` or `false`, however it was spelled.
pub fn check(talconfig: &mut Node) -> Findings {
    let mut findings = Findings::default();
    findings.value("the file", Shape::Of(CLUSTER), talconfig);
    findings
}

impl Findings {
    fn value(&mut self, key: &str, shape: Shape, node: &mut Node) {
        let line = node.line;
        let found = node.describe();
        let expected = match shape {
            _ if node.is_null() => return,
            Shape::Text if node.as_text().is_none() => "text",
            Shape::List | Shape::Nodes | Shape::Interfaces if node.as_list().is_none() => "a list",
            Shape::Map | Shape::Group | Shape::Of(_) if node.as_map().is_none() => "a map",
            Shape::Text | Shape::List | Shape::Map => return,
            Shape::Flag => return self.decode(key, &Type::Bool, node),
            Shape::Interfaces => {
                return self.decode(
                    key,
                    &Type::List(Box::new(Type::Record("v1alpha1.Device"))),
                    node,
                );
            }
            Shape::Nodes => {
                for node in node.items_mut() {
                    self.value(key, Shape::Of(NODE), node);
                }
                return;
            }
            Shape::Group => return self.group(key, node),
            Shape::Of(table) => return self.entries(table, node),
        };
        self.invalid
            .push(Problem::new(format!("{key}: expected {expected}, found {found}")).at_line(line));
    }

    fn group(&mut self, name: &str, group: &mut Node) {
        for key in NODE_ONLY.split_whitespace() {
            if let Some(value) = group.as_map_mut().and_then(|keys| keys.shift_remove(key)) {
                let problem = Problem::new(format!("`{name}.{key}`, which talhelper skips too"));
                self.unknown.push(problem.at_line(value.line));
            }
        }
        self.entries(NODE, group);
    }

    fn entries(&mut self, table: Table, node: &mut Node) {
        for (key, value) in node.as_map_mut().into_iter().flat_map(|map| map.iter_mut()) {
            match table
                .iter()
                .find(|(_, keys)| keys.split(' ').any(|known| known == key))
            {
                Some((shape, _)) => self.value(key, *shape, value),
                None => self
                    .unknown
                    .push(Problem::new(format!("`{key}`")).at_line(value.line)),
            }
        }
    }

    /// talhelper reads these into Talos's own types.
    fn decode(&mut self, key: &str, of: &Type, node: &mut Node) {
        let mut decoder = Decoder::new(Dialect::NEWEST);
        *node = decoder.below(key, of, node);
        self.invalid.extend(decoder.problems());
    }
}
