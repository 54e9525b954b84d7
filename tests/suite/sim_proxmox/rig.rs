//! A bare Proxmox client that reaches the simulator in memory, on tokio's paused clock.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use hyper::ext::ReasonPhrase;
use kedge_base::Time;
use kedge_sim::{Fault, Pace, Settings, Simulator, VmState};
use kedge_sys::clock::Clock;
use serde_json::Value;

pub type Form<'a> = &'a [(&'a str, &'a str)];

pub struct Rig {
    pub sim: Simulator,
    pub clock: Clock,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub reason: String,
    pub body: Value,
}

pub async fn pass(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}

pub fn host_address(number: u8) -> SocketAddr {
    ([127, 1, 0, number], 8006).into()
}

impl Answer {
    #[track_caller]
    pub fn data(mut self) -> Value {
        assert_eq!(self.status, 200, "{self:?}");
        self.body["data"].take()
    }

    /// The fragment may be in the status line, in the `message`, or among the `errors` by field.
    #[track_caller]
    pub fn fails(&self, status: u16, fragment: &str) {
        assert_eq!(self.status, status, "{self:?}");
        assert!(
            format!(
                "{} {} {}",
                self.reason, self.body["message"], self.body["errors"]
            )
            .contains(fragment),
            "no {fragment:?} in {self:?}"
        );
    }
}

impl Rig {
    pub fn new() -> Self {
        Self::with(Settings::default())
    }

    /// Starts just as a ten-second round does.
    pub fn with(settings: Settings) -> Self {
        let clock = Clock::starting_at(Time::from_timestamp(1_800_000_000, 0).unwrap());
        Self {
            sim: Simulator::new(
                Settings {
                    pace: Pace::Real,
                    ..settings
                },
                clock,
            ),
            clock,
        }
    }

    pub fn inject(&self, fault: Fault) {
        self.sim.inject(fault).unwrap();
    }

    pub fn request(&self, method: &str, path: &str) -> http::request::Builder {
        let request = http::Request::builder()
            .method(method)
            .uri(format!("/api2/json{path}"));
        request.header("authorization", format!("PVEAPIToken={}", self.sim.token()))
    }

    /// Through the first host that answers.
    pub async fn send(&self, request: http::request::Builder, body: impl Into<Bytes>) -> Answer {
        let session = (1..5)
            .find_map(|host| self.sim.dial(host_address(host), None).ok())
            .unwrap();
        let response = session
            .call(request.body(body.into()).unwrap())
            .await
            .unwrap();
        let reason = response
            .extensions()
            .get::<ReasonPhrase>()
            .map(|reason| reason.as_bytes().to_vec());
        Answer {
            status: response.status().as_u16(),
            reason: String::from_utf8(reason.unwrap_or_default()).unwrap(),
            body: serde_json::from_slice(&response.body().data).unwrap_or_default(),
        }
    }

    pub async fn call(&self, method: &str, path: &str, form: Form<'_>) -> Answer {
        let form = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs(form)
            .finish();
        match method {
            "GET" | "DELETE" => {
                self.send(self.request(method, &format!("{path}?{form}")), "")
                    .await
            }
            _ => self.send(self.request(method, path), form).await,
        }
    }

    pub async fn get(&self, path: &str) -> Value {
        self.send(self.request("GET", path), "").await.data()
    }

    /// Calls a route below the VM, on the host where it really is.
    pub async fn on_vm(&self, method: &str, vmid: u32, tail: &str, form: Form<'_>) -> Answer {
        self.call(
            method,
            &format!("/nodes/{}/qemu/{vmid}/{tail}", self.vm(vmid).host),
            form,
        )
        .await
    }

    pub async fn set(&self, vmid: u32, form: Form<'_>) -> Answer {
        self.on_vm("PUT", vmid, "config", form).await
    }

    pub async fn run(&self, method: &str, vmid: u32, tail: &str, form: Form<'_>) -> String {
        self.exit_status(self.on_vm(method, vmid, tail, form).await.data())
            .await
    }

    /// Like `run`, but gives the task's whole log.
    pub async fn log_of(&self, method: &str, vmid: u32, tail: &str, form: Form<'_>) -> String {
        let upid = self.on_vm(method, vmid, tail, form).await.data();
        self.exit_status(upid.clone()).await;
        let upid = upid.as_str().unwrap();
        let host = upid.split(':').nth(1).unwrap();
        let lines = self.get(&format!("/nodes/{host}/tasks/{upid}/log")).await;
        let lines = lines.as_array().unwrap().iter();
        Vec::from_iter(lines.map(|line| line["t"].as_str().unwrap())).join("\n")
    }

    /// Root's call, and its task if it has one, must succeed.
    pub async fn as_root(&self, method: &str, path: &str, form: Form<'_>) {
        let reply = self.sim.as_root(method, path, form).unwrap();
        if reply
            .as_str()
            .is_some_and(|reply| reply.starts_with("UPID:"))
        {
            assert_eq!(self.exit_status(reply).await, "OK", "{method} {path}");
        }
    }

    /// The type of each task that runs on a host.
    pub async fn active_tasks(&self, host: &str) -> Vec<String> {
        let tasks = self
            .get(&format!("/nodes/{host}/tasks?source=active"))
            .await;
        let tasks = tasks.as_array().unwrap().iter();
        tasks
            .map(|task| task["type"].as_str().unwrap().to_owned())
            .collect()
    }

    pub async fn exit_status(&self, upid: Value) -> String {
        let upid = upid.as_str().unwrap().replace('>', "%3E");
        let path = format!(
            "/nodes/{}/tasks/{upid}/status",
            upid.split(':').nth(1).unwrap()
        );
        for _ in 0..100 {
            if let Some(status) = self.get(&path).await["exitstatus"].as_str() {
                return status.to_owned();
            }
            pass(1).await;
        }
        panic!("{upid} never ended");
    }

    pub async fn begin_clone(&self, vmid: u32, form: Form<'_>) -> Answer {
        let (newid, name) = (vmid.to_string(), format!("vm{vmid}"));
        self.on_vm(
            "POST",
            9100,
            "clone",
            &[&[("newid", &*newid), ("name", &name)], form].concat(),
        )
        .await
    }

    /// A stopped Talos VM named `vmN`, at 127.1.1.N.
    pub async fn build(&self, vmid: u32, host: &str) {
        let upid = self
            .begin_clone(vmid, &[("full", "1"), ("target", host)])
            .await
            .data();
        assert_eq!(self.exit_status(upid).await, "OK");
        self.set(vmid, &[("ipconfig0", &format!("ip=127.1.1.{vmid}/24"))])
            .await
            .data();
    }

    pub async fn boot(&self, vmid: u32, host: &str) {
        self.build(vmid, host).await;
        assert_eq!(self.run("POST", vmid, "status/start", &[]).await, "OK");
        pass(30).await;
    }

    /// Makes running HA resources, numbered from 101, on these hosts.
    pub async fn manage(&self, hosts: &[&str]) {
        for (vmid, host) in (101..).zip(hosts) {
            self.build(vmid, host).await;
            self.call(
                "POST",
                "/cluster/ha/resources",
                &[("sid", &format!("vm:{vmid}"))],
            )
            .await
            .data();
        }
        pass(60).await;
    }

    pub async fn add_rule(&self, name: &str, affinity: &str, resources: &str) -> Answer {
        let form = [
            ("rule", name),
            ("type", "resource-affinity"),
            ("affinity", affinity),
            ("resources", resources),
        ];
        self.call("POST", "/cluster/ha/rules", &form).await
    }

    /// Repeats root's call until Proxmox takes it.
    pub async fn until_root_may(&self, method: &str, path: &str, form: Form<'_>) {
        for attempt in 1.. {
            let Err(refusal) = self.sim.as_root(method, path, form) else {
                return;
            };
            assert!(attempt < 1000, "{method} {path}: {refusal}");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// A VM's row in `/cluster/resources`, or null.
    pub async fn listed(&self, vmid: u32) -> Value {
        let rows = self.get("/cluster/resources?type=vm").await;
        rows.as_array()
            .unwrap()
            .iter()
            .find(|row| row["vmid"] == vmid)
            .cloned()
            .unwrap_or_default()
    }

    #[track_caller]
    pub fn vm(&self, vmid: u32) -> VmState {
        self.sim.inspect().vms.remove(&vmid).expect("the VM exists")
    }

    pub fn volumes_of(&self, vmid: u32) -> Vec<String> {
        self.sim
            .inspect()
            .volumes
            .into_iter()
            .filter(|(_, volume)| volume.owner == vmid)
            .map(|(id, _)| id)
            .collect()
    }

    pub fn guest(&self, vmid: u32) -> kedge_sim::guests::NodeSummary {
        self.sim
            .inspect()
            .guests
            .nodes
            .remove(&format!("vm{vmid}"))
            .expect("the guest has booted")
    }
}
