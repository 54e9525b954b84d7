//! Shamir's secret sharing over GF(256), for key groups. A share is one y for each byte of the
//! secret, then its x.

use zeroize::Zeroizing;

pub type Share = Zeroizing<Vec<u8>>;

pub fn split(secret: &[u8], shares: u8, threshold: u8) -> Vec<Share> {
    let mut shares: Vec<Share> = (1..=shares)
        .map(|x| Zeroizing::new(vec![x; secret.len() + 1]))
        .collect();
    for (index, byte) in secret.iter().enumerate() {
        let coefficients: Share = Zeroizing::new(
            (1..threshold)
                .map(|_| rand::random())
                .chain([*byte])
                .collect(),
        );
        for share in &mut shares {
            let x = share[secret.len()];
            share[index] = coefficients
                .iter()
                .fold(0, |sum, coefficient| multiply(sum, x) ^ coefficient);
        }
    }
    shares
}

/// Nothing if the shares differ in length or repeat an x.
pub fn combine(shares: &[Share]) -> Option<Share> {
    let length = shares.first()?.len().checked_sub(1)?;
    if shares.iter().any(|share| share.len() != length + 1) {
        return None;
    }
    let mut secret = Zeroizing::new(vec![0; length]);
    for (index, share) in shares.iter().enumerate() {
        let mut weight = 1;
        for (_, other) in shares
            .iter()
            .enumerate()
            .filter(|(other, _)| *other != index)
        {
            weight = multiply(
                weight,
                multiply(other[length], invert(other[length] ^ share[length])?),
            );
        }
        for (byte, y) in secret.iter_mut().zip(share.iter()) {
            *byte ^= multiply(*y, weight);
        }
    }
    Some(secret)
}

/// Modulo the AES polynomial, without a branch on either factor.
fn multiply(a: u8, b: u8) -> u8 {
    (0..8).rev().fold(0, |product: u8, bit| {
        (product << 1) ^ ((product >> 7) * 0x1b) ^ (((b >> bit) & 1) * a)
    })
}

/// Only public x coordinates are inverted.
fn invert(a: u8) -> Option<u8> {
    (1..=u8::MAX).find(|b| multiply(a, *b) == 1)
}
