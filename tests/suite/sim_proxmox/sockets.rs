//! The simulator behind real sockets.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use kedge_sim::{EMPTY_SCHEMATIC, Fault, NetworkClaim, Serving, Settings, Simulator};
use kedge_sys::clock::Clock;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use super::rig::Rig;

pub async fn served() -> (Rig, Serving, NetworkClaim) {
    let claim = kedge_sim::claim_network().unwrap();
    let sim = Simulator::new(
        Settings {
            network: claim.number(),
            ..Settings::default()
        },
        Clock::System,
    );
    (
        Rig {
            sim: sim.clone(),
            clock: Clock::System,
        },
        kedge_sim::serve(sim).await.unwrap(),
        claim,
    )
}

async fn exchange(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    head: &str,
    body: &str,
) -> String {
    let request = format!(
        "{head}\r\nHost: sim\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    response
}

/// The raw response to a GET, over TLS that is checked against `ca`.
pub async fn https_get(address: SocketAddr, ca: &str, token: &str, path: &str) -> String {
    let mut roots = rustls::RootCertStore::empty();
    roots
        .add(pem::parse(ca).unwrap().into_contents().into())
        .unwrap();
    let config = rustls::ClientConfig::builder_with_provider(kedge_sys::crypto::provider());
    let config = config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let stream = TcpStream::connect(address).await.unwrap();
    let stream = tokio_rustls::TlsConnector::from(Arc::new(config))
        .connect(ServerName::from(address.ip()), stream);
    let head = format!("GET /api2/json{path} HTTP/1.1\r\nAuthorization: PVEAPIToken={token}");
    exchange(stream.await.unwrap(), &head, "").await
}

async fn until_listening(address: SocketAddr, wanted: bool) {
    for _ in 0..3000 {
        if TcpStream::connect(address).await.is_ok() == wanted {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("{address} never came to listen: {wanted}");
}

#[tokio::test]
async fn proxmox_speaks_tls_with_its_reason_in_the_status_line() {
    let (Rig { sim, .. }, _serving, claim) = served().await;
    let address = ([127, claim.number(), 0, 4], 8006).into();
    let response = https_get(
        address,
        &sim.proxmox_ca(),
        &sim.token(),
        "/nodes/pve1/qemu/101/config",
    )
    .await;
    let line =
        "HTTP/1.1 500 Configuration file 'nodes/pve1/qemu-server/101.conf' does not exist\r\n";
    assert!(response.starts_with(line), "{response}");
    let factory = TcpStream::connect(sim.settings().factory_address())
        .await
        .unwrap();
    assert!(
        exchange(factory, "POST /schematics HTTP/1.1", "{}")
            .await
            .contains(EMPTY_SCHEMATIC)
    );
}

#[tokio::test]
async fn sockets_open_and_close_with_their_owners() {
    let (Rig { sim, .. }, serving, claim) = served().await;
    let at = |third, fourth, port| SocketAddr::from(([127, claim.number(), third, fourth], port));
    let (guest, host) = (at(1, 11, 50000), at(0, 2, 8006));
    let address = format!("ip={}/24", guest.ip());
    let form = [
        ("vmid", "101"),
        ("cpu", "host"),
        ("scsi0", "ceph:0,import-from=ceph:base-9100-disk-0"),
        ("ide2", "ceph:cloudinit"),
        ("net0", "virtio,bridge=k8s5001"),
        ("ipconfig0", &address),
        ("onboot", "1"),
        ("start", "1"),
    ];
    sim.as_root("POST", "/nodes/pve2/qemu", &form).unwrap();
    until_listening(guest, true).await;
    for (fault, listening) in [
        (
            Fault::HostDown {
                host: "pve2".into(),
            },
            false,
        ),
        (Fault::Clear, true),
    ] {
        sim.inject(fault).unwrap();
        until_listening(guest, listening).await;
        until_listening(host, listening).await;
    }
    drop(serving);
    until_listening(guest, false).await;
    until_listening(host, false).await;
}

#[tokio::test]
async fn each_simulator_needs_a_network_of_its_own() {
    let (Rig { sim, .. }, _serving, claim) = served().await;
    assert_ne!(kedge_sim::claim_network().unwrap().number(), claim.number());
    let clash = kedge_sim::serve(sim.fork(Clock::System))
        .await
        .err()
        .unwrap();
    assert!(
        clash.message.starts_with("cannot listen on 127."),
        "{clash}"
    );
}
