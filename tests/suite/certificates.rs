//! What kedge says of a node's certificate, over a real socket.

use std::sync::Arc;

use kedge_io::clients::{Connector, Fault, Protocol, Sockets, Tls};
use kedge_model::Trust;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, date_time_ymd};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;

fn authority() -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// Calls a node whose certificate has this name and is valid between these years.
async fn fault(name: &str, [from, until]: [i32; 2], is_of_the_cluster: bool) -> Fault {
    let issuer = authority();
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.not_before = date_time_ymd(from, 1, 1);
    params.not_after = date_time_ymd(until, 1, 1);
    let key = KeyPair::generate().unwrap();
    let chain = vec![params.signed_by(&key, &issuer).unwrap().der().clone()];
    let config = ServerConfig::builder_with_provider(kedge_sys::crypto::provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())
        .unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}/", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let (stream, _) = listener.accept().await.unwrap();
        let _ = TlsAcceptor::from(Arc::new(config)).accept(stream).await;
    });

    let trusted = if is_of_the_cluster {
        issuer
    } else {
        authority()
    };
    let tls = Tls {
        trust: Trust::Authority(trusted.pem()),
        identity: None,
    };
    let transport = Sockets.open(Protocol::Grpc, &tls).unwrap();
    let request = http::Request::post(url).body(Default::default()).unwrap();
    transport.send(request).await.err().unwrap()
}

#[tokio::test]
async fn only_another_issuer_makes_a_node_foreign() {
    let now = [2000, 4000];
    assert!(matches!(
        fault("127.0.0.1", now, false).await,
        Fault::Untrusted(_)
    ));
    for (name, years, words) in [
        ("127.0.0.1", [3999, 4000], "its clock is ahead"),
        ("127.0.0.1", [2000, 2001], "its clock is behind"),
        ("127.0.0.2", now, "lacks this address"),
    ] {
        let fault = fault(name, years, true).await;
        assert!(
            matches!(&fault, Fault::InvalidCertificate(why) if why.contains(words)),
            "{fault:?}"
        );
    }
}
