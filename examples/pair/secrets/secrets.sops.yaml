proxmox:
    token: ENC[AES256_GCM,data:2usiWc2snn716NzDp+/3RrqDs5ZL9vMeUtdePV36v51gp5bNCqMumTNTqF9apM79uLVR3X4=,iv:VJDrqlSmXxHYgxJ95racbyLySZ5x0+MoxY/Yht5oRYE=,tag:LU5N7oQefeRlupm4/rVNZQ==,type:str]
sops:
    age:
        - enc: |
            -----BEGIN AGE ENCRYPTED FILE-----
            YWdlLWVuY3J5cHRpb24ub3JnL3YxCi0+IFgyNTUxOSBiVktKeTVpT04yaGpjNXNX
            S2Q3akRBUEtiNWZkZjNGMFd4ekR0dm8xSUVZClA2dEpGMkVzeERGbkhtOGRsMGkw
            YlJUM2ZUWm5QNis5S3VER2l3Y2VmcUUKLT4gS3UtZ3JlYXNlIFxdIXkgJnJie2Ug
            MWdoIE9jYDoKCi0tLSBrY1NXaXRoSWMrZE52U2lHbThROWg3MXdBYnJJNW41S3Zs
            Q1ZOeWJGOUV3Cr+itLJx1cjOk33A+slXv5VqDP+46j02GLnuMbMPBIZ43yhpFYpI
            ym4zxPcyRmZzkZyN04gYrwkuUCxq7YmIPds=
            -----END AGE ENCRYPTED FILE-----
          recipient: age1num48swewgrlhzvn4mwe0plrd5gv6n9ks6nu2lhkmr5gtplucvhq2lk5xt
    lastmodified: "2026-12-26T11:20:07Z"
    mac: ENC[AES256_GCM,data:kf3wZlqYaNPODcf33C9JTMGeMTdZkH5TZcsC6QKosW0i7Kw9JGn0sf7t1MqqT3vQqxxwn5BZOl9/qqJtgP+Ar8gBux7dhRyMhx442qSZC5HBbXO6L9m63xPXxihbj4tDTGgBGXiDYEe+RGId5Rcr2pPW2jfjsnSWxmsMxoetMhk=,iv:GJnllLdxrF0+V5+nOpRvbIhAflPuQR5dA16CotMRCcc=,tag:G9V15B9w8ysq5xZrh3od7A==,type:str]
    unencrypted_suffix: _unencrypted
    version: 3.13.1
