//! Writes to Talos that bypass kedge's client, whose writes only the executor can call.

use std::net::Ipv4Addr;

use bytes::{BufMut, BytesMut};
use kedge_io::clients::{Protocol, Tls};
use kedge_machineconfig::Bundle;
use kedge_model::Trust;
use kedge_sys::wire::machine::ApplyConfigurationRequest;
use kedge_sys::wire::machine::apply_configuration_request::Mode;

use super::{HOUR, Lab};

impl Lab {
    /// Replaces a text in a node's running config, as a person might.
    pub async fn edit_config(&self, name: &str, old: &str, new: &str) {
        let desired = self.load().unwrap();
        let live = self.node(name);
        let cluster = &desired.clusters[&live.cluster.unwrap()];
        let node = cluster.nodes.iter().find(|node| node.name == name).unwrap();
        let request = ApplyConfigurationRequest {
            data: live
                .active_config
                .unwrap()
                .to_string()
                .replace(old, new)
                .into(),
            mode: Mode::NoReboot.into(),
            ..Default::default()
        };
        self.talosctl(
            &cluster.bundle,
            node.ip.unwrap(),
            "ApplyConfiguration",
            request,
        )
        .await;
    }

    /// Calls one method of `MachineService`. The referee judges it like any other call.
    pub async fn talosctl(
        &self,
        bundle: &Bundle,
        node: Ipv4Addr,
        method: &str,
        request: impl prost::Message,
    ) {
        let identity = bundle.talos_admin(self.clock.now(), HOUR).unwrap();
        let tls = Tls {
            trust: Trust::Authority(identity.ca.clone()),
            identity: Some(identity),
        };
        // A gRPC frame: not compressed, the length, the message.
        let mut frame = BytesMut::new();
        frame.put_u8(0);
        frame.put_u32(request.encoded_len().try_into().unwrap());
        request.encode(&mut frame).unwrap();
        let request = http::Request::post(format!(
            "https://{node}:50000/machine.MachineService/{method}"
        ))
        .header("content-type", "application/grpc")
        .body(frame.freeze())
        .unwrap();
        let transport = self.connector().open(Protocol::Grpc, &tls).unwrap();
        let response = transport.send(request).await.unwrap();
        // A refusal has no message, so its status comes in the headers.
        assert!(
            response
                .headers()
                .get("grpc-status")
                .is_none_or(|status| status == "0"),
            "{:?}",
            response.headers()
        );
    }
}
