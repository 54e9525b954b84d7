//! Guests with a clock, and plain clients of both of their APIs. Nodes are `cp1` to `cp4`, `w1` and
//! `w2`.

use std::net::{Ipv4Addr, SocketAddrV4};

use bytes::{Buf, Bytes};
use chrono::TimeDelta;
use kedge_base::Time;
use kedge_sim::endpoint::{Body, Dropped, KUBERNETES_PORT, Peer, Refusal, TALOS_PORT};
use kedge_sim::guests::{ClusterSummary, GuestFault, Guests, NodeSummary};
use kedge_sim::hardware::{Cause, DiskId, FromGuest, Hardware, Image, ToGuest};
use kedge_sim::referee::ViolationKind;
use kedge_sys::wire::machine::apply_configuration_request::Mode;
use kedge_sys::wire::{common, cosi, machine};
use prost::Message;
use serde_json::{Value, json};
use tonic::{Code, Status};

use super::pki::{Keys, VIP};

const NODES: [&str; 6] = ["cp1", "cp2", "cp3", "cp4", "w1", "w2"];

pub struct Rig {
    pub guests: Guests,
    pub now: Time,
    pub keys: Keys,
    /// The certificates that calls are made with.
    pub talos_client: String,
    pub kubernetes_client: String,
    /// Sent with every Talos call.
    pub metadata: Vec<(&'static str, String)>,
    version: &'static str,
}

pub fn number(node: &str) -> u8 {
    11 + NODES.iter().position(|known| *known == node).unwrap() as u8
}

pub fn address(node: &str) -> Ipv4Addr {
    if node == "vip" {
        VIP.parse().unwrap()
    } else {
        Ipv4Addr::new(127, 9, 0, number(node))
    }
}

pub fn code<T>(outcome: Result<T, Status>) -> Code {
    outcome.map_or_else(|status| status.code(), |_| Code::Ok)
}

impl Rig {
    /// The nodes wait in maintenance mode.
    pub fn booted(version: &'static str, nodes: &[&str]) -> Self {
        let keys = Keys::new();
        let mut rig = Self {
            guests: Guests::new(7, 1),
            now: "2027-01-01T00:00:00Z".parse().unwrap(),
            talos_client: keys.talos.client("os:admin"),
            kubernetes_client: keys.kubernetes.client("system:masters"),
            keys,
            metadata: Vec::new(),
            version,
        };
        for node in nodes.iter() {
            rig.power_on(node);
        }
        rig.rest();
        rig
    }

    pub fn configured(version: &'static str, nodes: &[&str]) -> Self {
        let mut rig = Self::booted(version, nodes);
        for node in nodes {
            rig.patch(node, json!({}), Mode::Auto).unwrap();
        }
        rig.rest();
        rig
    }

    pub fn running(version: &'static str, nodes: &[&str]) -> Self {
        let mut rig = Self::configured(version, nodes);
        rig.bootstrap("cp1").unwrap();
        rig.rest();
        rig
    }

    pub fn cluster(version: &'static str) -> Self {
        Self::running(version, &["cp1", "cp2", "cp3", "w1", "w2"])
    }

    pub fn power_on(&mut self, node: &str) {
        let hardware = Hardware {
            mac: None,
            vmid: number(node).into(),
            uuid: format!("uuid-of-{node}"),
            disk: DiskId(number(node).into()),
            image: Image {
                version: self.version.parse().unwrap(),
                schematic: None,
                has_secure_boot: false,
            },
            is_installed: true,
            hostname: node.to_owned(),
            address: Some(address(node)),
            other_addresses: Vec::new(),
            is_uefi: false,
            has_agent_port: false,
            cores: 2,
            memory_mib: 2048,
        };
        self.guests.handle(ToGuest::PowerOn(hardware), self.now);
    }

    pub fn power_off(&mut self, node: &str, cause: Cause) {
        self.guests.handle(
            ToGuest::PowerOff {
                vmid: number(node).into(),
                cause,
            },
            self.now,
        );
    }

    pub fn destroy(&mut self, node: &str, cause: Cause) {
        self.power_off(node, cause);
        let disk = DiskId(number(node).into());
        self.guests
            .handle(ToGuest::DiskErased { disk, cause }, self.now);
    }

    pub fn inject(&mut self, fault: GuestFault) {
        self.guests.inject(fault, self.now);
    }

    pub fn wait(&mut self, time: TimeDelta) -> Vec<FromGuest> {
        self.now += time;
        self.guests.advance(self.now)
    }

    /// Long enough for anything but a timeout to finish.
    pub fn rest(&mut self) -> Vec<FromGuest> {
        self.wait(TimeDelta::seconds(5))
    }

    #[track_caller]
    pub fn until(&mut self, mut reached: impl FnMut(&mut Self) -> bool) {
        while !reached(self) {
            self.now = self
                .guests
                .next_due()
                .expect("the guests came to rest first");
            self.guests.advance(self.now);
        }
    }

    pub fn node(&self, node: &str) -> NodeSummary {
        self.guests.summary().nodes.remove(node).unwrap()
    }

    pub fn state(&self) -> ClusterSummary {
        self.guests.summary().clusters.remove("demo").unwrap()
    }

    pub fn members(&self) -> Vec<String> {
        self.state()
            .members
            .into_iter()
            .map(|member| member.name)
            .collect()
    }

    pub fn violation_kinds(&self) -> Vec<ViolationKind> {
        self.guests
            .stats()
            .violations
            .iter()
            .map(|violation| violation.kind)
            .collect()
    }

    pub fn dial(&mut self, node: &str, port: u16) -> Result<Peer, Refusal> {
        let client = if port == TALOS_PORT {
            &self.talos_client
        } else {
            &self.kubernetes_client
        };
        self.guests.dial(
            SocketAddrV4::new(address(node), port),
            Some(client),
            self.now,
        )
    }

    fn exchange(
        &mut self,
        node: &str,
        port: u16,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Body>, String> {
        let peer = self
            .dial(node, port)
            .map_err(|refusal| refusal.to_string())?;
        let response = self
            .guests
            .serve(&peer, request, self.now)
            .map_err(|Dropped| Dropped.to_string())?;
        if !response.body().delay.is_zero() {
            self.wait(TimeDelta::from_std(response.body().delay).unwrap());
        }
        Ok(response)
    }

    /// A method without a service is MachineService's.
    pub fn stream<R: Message + Default>(
        &mut self,
        node: &str,
        method: &str,
        requests: &[impl Message],
    ) -> Result<Vec<R>, Status> {
        let service = if method.contains('/') {
            ""
        } else {
            "machine.MachineService/"
        };
        let mut builder = http::Request::post(format!("/{service}{method}"));
        for (key, value) in &self.metadata {
            builder = builder.header(*key, value);
        }
        let frame =
            |message: Vec<u8>| [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
        let body: Vec<_> = requests
            .iter()
            .flat_map(|request| frame(request.encode_to_vec()))
            .collect();
        let response = self
            .exchange(node, TALOS_PORT, builder.body(body.into()).unwrap())
            .map_err(Status::unavailable)?;
        if let Some(failure) = Status::from_header_map(response.headers()) {
            return Err(failure);
        }
        let (mut data, mut replies) = (response.into_body().data, Vec::new());
        while data.try_get_u8().is_ok() {
            let length = data.get_u32() as usize;
            replies.push(R::decode(data.split_to(length)).unwrap());
        }
        Ok(replies)
    }

    pub fn call<R: Message + Default>(
        &mut self,
        node: &str,
        method: &str,
        request: impl Message,
    ) -> Result<R, Status> {
        Ok(self.stream(node, method, &[request])?.remove(0))
    }

    pub fn order(&mut self, node: &str, method: &str, request: impl Message) -> Result<(), Status> {
        self.call(node, method, request)
    }

    pub fn download(
        &mut self,
        node: &str,
        method: &str,
        request: impl Message,
    ) -> Result<Vec<u8>, Status> {
        Ok(self
            .stream::<common::Data>(node, method, &[request])?
            .into_iter()
            .flat_map(|data| data.bytes)
            .collect())
    }

    pub fn bootstrap(&mut self, node: &str) -> Result<(), Status> {
        self.order(node, "Bootstrap", ())
    }

    pub fn config(&self, node: &str, patch: Value) -> String {
        self.keys.config(node.starts_with("cp"), patch)
    }

    pub fn apply(
        &mut self,
        node: &str,
        config: &str,
        mode: Mode,
        dry_run: bool,
    ) -> Result<machine::ApplyConfiguration, Status> {
        let request = machine::ApplyConfigurationRequest {
            data: config.into(),
            mode: mode.into(),
            dry_run,
            try_mode_timeout: None,
        };
        Ok(self
            .call::<machine::ApplyConfigurationResponse>(node, "ApplyConfiguration", request)?
            .messages
            .remove(0))
    }

    /// Applies the base config with one patch.
    pub fn patch(
        &mut self,
        node: &str,
        patch: Value,
        mode: Mode,
    ) -> Result<machine::ApplyConfiguration, Status> {
        self.apply(node, &self.config(node, patch), mode, false)
    }

    /// `path` is `namespace/Type.group/id`, without `.talos.dev`.
    pub fn resource(&mut self, node: &str, path: &str) -> Result<cosi::Resource, Status> {
        let [namespace, kind, id] = path.split('/').collect::<Vec<_>>().try_into().unwrap();
        let request = cosi::GetRequest {
            namespace: namespace.into(),
            r#type: format!("{kind}.talos.dev"),
            id: id.into(),
        };
        Ok(self
            .call::<cosi::GetResponse>(node, "cosi.resource.State/Get", request)?
            .resource
            .unwrap())
    }

    #[track_caller]
    pub fn spec(&mut self, node: &str, path: &str) -> Value {
        let text = self.resource(node, path).unwrap().spec.unwrap().yaml_spec;
        kedge_base::yaml::documents(&text).unwrap()[0].expose_json()
    }

    pub fn machine_status(&mut self, node: &str) -> Value {
        self.spec(node, "runtime/MachineStatuses.runtime/machine")
    }

    /// `line` is a method and a path. A PATCH with a field manager applies; any other merges.
    pub fn kubernetes_at(
        &mut self,
        node: &str,
        line: &str,
        body: Value,
    ) -> Result<(u16, Value), String> {
        let (method, path) = line.split_once(' ').unwrap();
        let content_type = match method {
            "PATCH" if path.contains("fieldManager") => "application/apply-patch+yaml",
            "PATCH" => "application/merge-patch+json",
            _ => "application/json",
        };
        let body = if body.is_null() {
            Bytes::new()
        } else {
            body.to_string().into()
        };
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", content_type)
            .body(body);
        let response = self.exchange(node, KUBERNETES_PORT, request.unwrap())?;
        Ok((
            response.status().as_u16(),
            serde_json::from_slice(&response.body().data).unwrap_or_default(),
        ))
    }

    #[track_caller]
    pub fn send(&mut self, line: &str, body: Value) -> (u16, Value) {
        self.kubernetes_at("vip", line, body).unwrap()
    }

    #[track_caller]
    pub fn get(&mut self, path: &str) -> Value {
        let (status, body) = self.send(&format!("GET {path}"), Value::Null);
        assert_eq!(status, 200, "{body}");
        body
    }

    #[track_caller]
    pub fn names(&mut self, path: &str) -> Vec<String> {
        let list = self.get(path);
        list["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(|item| item["metadata"]["name"].as_str().unwrap().into())
            .collect()
    }

    #[track_caller]
    pub fn cordon(&mut self, node: &str, cordon: bool) {
        assert_eq!(
            self.send(
                &format!("PATCH /api/v1/nodes/{node}"),
                json!({"spec": {"unschedulable": cordon}})
            )
            .0,
            200
        );
    }

    pub fn evict(&mut self, namespace: &str, pod: &str) -> (u16, Value) {
        self.send(
            &format!("POST /api/v1/namespaces/{namespace}/pods/{pod}/eviction"),
            json!({"metadata": {"name": pod}}),
        )
    }

    /// Cordons and evicts, and does not wait for the pods to stop.
    pub fn begin_drain(&mut self, node: &str) {
        self.cordon(node, true);
        for pod in self.get(&format!(
            "/api/v1/pods?fieldSelector=spec.nodeName%3D{node}"
        ))["items"]
            .as_array()
            .unwrap()
        {
            let metadata = &pod["metadata"];
            if metadata["ownerReferences"][0]["kind"] == "ReplicaSet" {
                assert_eq!(
                    self.evict(
                        metadata["namespace"].as_str().unwrap(),
                        metadata["name"].as_str().unwrap()
                    )
                    .0,
                    201
                );
            }
        }
    }

    pub fn drain(&mut self, node: &str) {
        self.begin_drain(node);
        self.rest();
    }

    /// A budget over the pods that run on every node.
    pub fn put_budget(&mut self, mut spec: Value) {
        spec["selector"] = json!({"matchLabels": {"app": "web"}});
        let metadata = json!({"name": "keep-web", "namespace": "default"});
        let budget = json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": spec});
        self.guests.person_puts("demo", budget, self.now).unwrap();
    }
}
