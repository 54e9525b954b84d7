//! What a talconfig says of one node, as the Talos documents that talhelper makes of it.

use serde_json::{Value, json};

use super::folder::{Folder, is_template};
use super::links;
use kedge_base::problem::{Problem, Problems};
use kedge_base::yaml::Node;
use kedge_machineconfig::Feature;
use kedge_model::{Minor, Role};

pub struct Settings<'a> {
    file: &'a Node,
    node: &'a Node,
    contract: Minor,
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> + Clone {
    list.as_array().into_iter().flatten()
}

pub fn document(kind: &str, fields: &Value) -> Value {
    let mut document = json!({"apiVersion": "v1alpha1", "kind": kind});
    for (key, value) in fields.as_object().into_iter().flatten() {
        document[key] = value.clone();
    }
    document
}

/// Without what is null, and the maps that held nothing else.
fn pruned(value: Value) -> Value {
    match value {
        Value::Object(entries) if !entries.is_empty() => {
            let entries = entries
                .into_iter()
                .map(|(key, value)| (key, pruned(value)))
                .filter(|(_, it)| !it.is_null());
            Some(Value::from_iter(entries))
                .filter(|kept| *kept != json!({}))
                .unwrap_or_default()
        }
        Value::Array(items) => items.into_iter().map(pruned).collect(),
        other => other,
    }
}

fn some(list: impl IntoIterator<Item = Value>) -> Value {
    Some(Vec::from_iter(list))
        .filter(|list| !list.is_empty())
        .into()
}

impl<'a> Settings<'a> {
    pub fn new(file: &'a Node, node: &'a Node, contract: Minor) -> Self {
        Self {
            file,
            node,
            contract,
        }
    }

    fn is_on(keys: &Node, key: &str) -> bool {
        keys.get(key).and_then(Node::as_text) == Some("true")
    }

    pub fn role(&self) -> Role {
        if Self::is_on(self.node, "controlPlane") {
            Role::ControlPlane
        } else {
            Role::Worker
        }
    }

    pub fn admits_workloads(&self) -> bool {
        Self::is_on(self.file, "allowSchedulingOnControlPlanes")
            || Self::is_on(self.file, "allowSchedulingOnMasters")
    }

    fn group(&self) -> Option<&'a Node> {
        self.file.get(if self.role() == Role::Worker {
            "worker"
        } else {
            "controlPlane"
        })
    }

    /// The node's own value takes the place of its group's whole.
    pub fn get(&self, key: &str) -> Option<&'a Node> {
        let is_set = |value: &Node| {
            value
                .as_text()
                .map_or(!value.is_null(), |text| !["", "false"].contains(&text))
        };
        // This one alone is no pointer to talhelper, so it is unset if all of its fields are.
        let is_given = |value: &&Node| match value.as_map() {
            Some(fields) if key == "machineSpec" => fields.values().any(is_set),
            _ => is_set(value),
        };
        [Some(self.node), self.group()]
            .into_iter()
            .flatten()
            .find_map(|keys| keys.get(key).filter(is_given))
    }

    pub fn text(&self, key: &str) -> Option<&'a str> {
        self.get(key)?.as_text()
    }

    pub fn json(&self, key: &str) -> Value {
        self.get(key).map(Node::expose_json).unwrap_or_default()
    }

    fn of_cluster(&self, key: &str) -> Value {
        self.file
            .get(key)
            .map(Node::expose_json)
            .unwrap_or_default()
    }

    /// The node's and its group's, for the keys that add up unless `overriding` is on.
    fn both(&self, key: &str, overriding: &str) -> [&'a [Node]; 2] {
        let group = if !Self::is_on(self.node, overriding)
            || self.node.get(key).is_none_or(Node::is_null)
        {
            self.group()
        } else {
            None
        };
        [Some(self.node), group].map(|keys| {
            keys.and_then(|keys| keys.get(key)?.as_list())
                .unwrap_or_default()
        })
    }

    pub fn patches(&self) -> Vec<&'a Node> {
        let [own, group] = self.both("patches", "overridePatches");
        let all = self.file.get("patches").and_then(Node::as_list);
        group
            .iter()
            .chain(own)
            .chain(all.unwrap_or_default())
            .collect()
    }

    pub fn documents(
        &self,
        folder: &mut Folder,
        lost: &mut Vec<Problem>,
    ) -> Result<Vec<Value>, Problems> {
        let mut documents = vec![self.machine(folder, lost)?];
        documents.extend(self.kubernetes(folder, lost)?);
        documents.extend(self.network(lost));
        let firewall = self.json("ingressFirewall");
        let action = json!({"ingress": firewall["defaultAction"].as_str().unwrap_or("accept")});
        if firewall.is_object() {
            documents.push(document("NetworkDefaultActionConfig", &action));
        }
        let lists = [
            ("NetworkRuleConfig", firewall["rules"].clone()),
            ("ExtensionServiceConfig", self.json("extensionServices")),
            ("VolumeConfig", self.json("volumes")),
            ("UserVolumeConfig", self.json("userVolumes")),
        ];
        documents.extend(
            lists
                .iter()
                .flat_map(|(kind, list)| items(list).map(|fields| document(kind, fields))),
        );
        for entry in self
            .both("extraManifests", "overrideExtraManifests")
            .into_iter()
            .flatten()
        {
            lost.push(
                Problem::new("`extraManifests`")
                    .at_line(entry.line)
                    .hint("add its file under `patches`"),
            );
        }
        Ok(documents
            .into_iter()
            .map(pruned)
            .filter(|document| !document.is_null())
            .collect())
    }

    fn machine(&self, folder: &mut Folder, lost: &mut Vec<Problem>) -> Result<Value, Problems> {
        let names = self
            .both("certSANs", "overrideMachineCertSANs")
            .into_iter()
            .flatten()
            .map(Node::expose_json);
        let names = some(
            items(&self.of_cluster("additionalMachineCertSans"))
                .cloned()
                .chain(names),
        );
        // Later contracts boot with the image's own arguments.
        let has_arguments =
            !Feature::UkiCmdline.is_in(self.contract) && self.json("machineSpec")["useUKI"] != true;
        let arguments = has_arguments
            .then(|| self.json("schematic")["customization"]["extraKernelArgs"].clone());
        Ok(json!({"machine": {
            "certSANs": names,
            "install": {"diskSelector": self.json("installDiskSelector"), "extraKernelArgs": arguments},
            "disks": self.json("machineDisks"),
            "kernel": {"modules": self.json("kernelModules")},
            "files": with_contents(self.json("machineFiles"), "content", folder, lost)?,
        }}))
    }

    fn kubernetes(
        &self,
        folder: &mut Folder,
        lost: &mut Vec<Problem>,
    ) -> Result<Vec<Value>, Problems> {
        let [labels, annotations, taints] =
            ["nodeLabels", "nodeAnnotations", "nodeTaints"].map(|key| {
                let entries = self.get(key).and_then(Node::as_map).into_iter().flatten();
                let (templates, plain): (Vec<_>, Vec<_>) =
                    entries.partition(|(_, it)| it.as_text().is_some_and(is_template));
                let problem = |(name, value): (&String, &Node)| {
                    Problem::new(format!("`{key}.{name}`, which is a Go template"))
                        .at_line(value.line)
                };
                lost.extend(templates.into_iter().map(problem));
                let plain = Value::from_iter(
                    plain
                        .into_iter()
                        .map(|(name, value)| (name, value.as_text().unwrap_or_default())),
                );
                Some(plain).filter(|plain| *plain != json!({}))
            });
        let is_control_plane = self.role() == Role::ControlPlane;
        let cni = self.of_cluster("cniConfig");
        let names = is_control_plane.then(|| self.of_cluster("additionalApiServerCertSans"));
        let mut network = json!({
            "dnsDomain": self.of_cluster("domain"),
            "podSubnets": self.of_cluster("clusterPodNets"),
            "serviceSubnets": self.of_cluster("clusterSvcNets"),
        });
        let manifests =
            with_contents(self.of_cluster("inlineManifests"), "contents", folder, lost)?;
        if !Feature::MultiDocumentConfig.is_in(self.contract) {
            network["cni"] = cni;
            // talhelper's labels take the place of those that Talos generates.
            let removal = self
                .get("nodeLabels")
                .map(|_| json!({"machine": {"nodeLabels": {"$patch": "delete"}}}));
            let legacy = json!({
                "machine": {"nodeLabels": labels, "nodeAnnotations": annotations, "nodeTaints": taints},
                "cluster": {"network": network, "apiServer": {"certSANs": names}, "inlineManifests": manifests},
            });
            return Ok(removal.into_iter().chain([legacy]).collect());
        }
        let urls = (cni["name"] == "custom").then(|| cni["urls"].clone());
        let has_other_cni =
            is_control_plane && cni["name"].as_str().is_some_and(|name| name != "flannel");
        if cni["flannel"].is_object() {
            lost.push(Problem::new("`cniConfig.flannel`").hint("patch KubeFlannelCNIConfig"));
        }
        let documents = [
            Some(json!({"cluster": {"inlineManifests": manifests, "extraManifests": urls}})),
            Some(document("KubeNetworkConfig", &network)),
            Some(document(
                "KubeNodeConfig",
                &json!({"labels": labels, "annotations": annotations, "taints": taints}),
            )),
            is_control_plane
                .then(|| document("KubeAPIServerConfig", &json!({"certExtraSANs": names}))),
            has_other_cni.then(|| document("KubeFlannelCNIConfig", &json!({"$patch": "delete"}))),
        ];
        Ok(documents.into_iter().flatten().collect())
    }

    fn network(&self, lost: &mut Vec<Problem>) -> Vec<Value> {
        let hostname = if !Self::is_on(self.node, "ignoreHostname") {
            self.text("hostname")
        } else {
            None
        };
        let servers = self.json("nameservers");
        let interfaces = self.json("networkInterfaces");
        let has_no_domain = self.get("disableSearchDomain").is_some();
        if !Feature::NetworkDocuments.is_in(self.contract) {
            return vec![json!({"machine": {"network": {
                "hostname": hostname,
                "nameservers": servers,
                "disableSearchDomain": has_no_domain.then_some(true),
                "interfaces": interfaces,
            }}})];
        }
        let resolver = json!({
            "nameservers": some(items(&servers).map(|address| json!({"address": address}))),
            "searchDomains": {"disableDefault": has_no_domain},
        });
        let resolver = (has_no_domain || items(&servers).next().is_some())
            .then(|| document("ResolverConfig", &resolver));
        let hostname = hostname
            .map(|name| document("HostnameConfig", &json!({"auto": "off", "hostname": name})));
        let line = self
            .get("networkInterfaces")
            .map_or(0, |interfaces| interfaces.line);
        let mut lose =
            |key: &str| lost.push(Problem::new(format!("`networkInterfaces.{key}`")).at_line(line));
        resolver
            .into_iter()
            .chain(hostname)
            .chain(links::documents(&interfaces, &mut lose))
            .collect()
    }
}

/// Fills in the entries whose text is `@` and a path.
fn with_contents(
    mut list: Value,
    key: &str,
    folder: &mut Folder,
    lost: &mut Vec<Problem>,
) -> Result<Value, Problems> {
    for entry in list
        .as_array_mut()
        .into_iter()
        .flatten()
        .filter_map(Value::as_object_mut)
    {
        let fills = entry
            .shift_remove("skipEnvsubst")
            .is_none_or(|skips| skips == false);
        if let Some(Value::String(text)) = entry.get_mut(key)
            && let Some(path) = text.strip_prefix('@')
        {
            let layout = Problem::new(format!(
                "the layout that talhelper gives {path}, which is kept as written"
            ));
            if fills {
                lost.push(layout.hint("look for it in `kedge plan` before you enforce"));
            }
            *text = folder.content(text, fills)?;
        }
    }
    Ok(list)
}
