"""How public data sets name their files, and who the patient is. Only the form of the names is theirs.

In a pattern, `#` is a digit, `%` a hexadecimal one, `@` a capital, `?` a small letter or digit, and `[a|b]` a choice.
What stands in `<>` is drawn once for each patient. `{p}` counts the patients, `{s}` the scans of one, and `{n}` all
scans. `*` is the folder of the images or of the masks. Without it, the first folder is the class.
"""

import random
import re
import string

HEX8, UID = "%" * 8, "1.3.6.1.4.1.14519.5.2.1.6279.6001.1" + "#" * 29
DATE = "201#0[1|4|7|9][0|1|2][2|5|8]"
# The most scans that a patient has, and the pattern.
SCHEMES = {
    "ACDC": (2, "*/patient{p:03}_frame{s:02}"),
    "ADNI": (3, "<[AD|CN]>/ADNI_<0[02|11|23|41|67]_S_####>_MR_MPR__GradWarp__N3_Br_2007#############_S#####_I#####"),
    "AMOS": (1, "*/amos_{p:04}"),
    "APTOS": (1, f"[0|1|2]/{HEX8}%%%%"),
    "ATLAS": (1, "*/sub-r00<[1|2|3|4|9]>s{p:03}_ses-1_space-MNI152NLin2009aSym"),
    "autoPET": (2, f"*/fdg_<{HEX8}%%>_0[1|4|8]-1#-200#-NA-[PET-CT Ganzkoerper|Unspecified CT]-#####"),
    "BCSS": (4, "*/TCGA-<[A1|A2|BH|E2]-A#@@>-DX1_xmin#####_ymin#####_MPP-0.2500"),
    "BONBID-HIE": (1, "*/MGHNICU_{p:03}-VISIT_01"),
    "BraTS 2018": (1, "*/Brats18_[2013_{p}|CBICA_A@@|CBICA_B@@|TCIA0#_{p:03}|TCIA1[0|2|3]_{p:03}|TCIA0#_{p:03}]_1"),
    "BraTS 2021": (1, "*/BraTS2021_{p:05}"),
    "BraTS 2023": (2, "*/BraTS-GLI-{p:05}-{s:03}"),
    "BreakHis": (8, "<[B|M]>/SOB_<[B|M]>_<[A|F|PT|TA|DC|LC|MC|PC]>-14-<[1|2]####[|AB|CD]>-[40|100|200|400]-{s:03}"),
    "BreakHis in folders": (
        8,
        "<[B|M]>/SOB/SOB_<[A|F|PT|TA|DC|LC|MC|PC]>_14-<[1|2]####[|AB]>/[40|100]X/SOB_<[A|F|PT|TA|DC|LC|MC|PC]>-14-<[1|2]####[|AB]>-{s:03}",
    ),
    "BTCV": (1, "*/img{p:04}"),
    "BUS-BRA": (2, "*/bus_{p:04}-[l|r|s]"),
    "BUSI": (1, "<[benign|malignant]>/<[benign|malignant]> ({p})"),
    "C-NMC": (6, "<[all|hem]>/UID_{p}_[1|2|3|4]#_{s}_<[all|hem]>"),
    "Calgary-Campinas": (1, "*/CC{p:04}_[philips|siemens|ge]_[15|3]_[4|5|6]#_[M|F]"),
    "Camelyon17": (6, "[normal|tumour]/patch_patient_{p:03}_node_[0|1|4]_x_###0_y_###0"),
    "CAMUS": (4, "*/patient{p:04}_[2|4]CH_[ED|ES]"),
    "CBIS-DDSM": (4, "[benign|malignant]/<[Calc|Mass]>_P_{p:05}_[LEFT|RIGHT]_[CC|MLO]_1"),
    "CHASE_DB1": (2, "*/Image_{p:02}[L|R]"),
    "ChestX-ray14": (4, "[normal|effusion]/{p:08}_{s:03}"),
    "CheXpert": (4, "[normal|edema]/patient{p:05}/study[1|2|3]/view1_[frontal|lateral]"),
    "COVID-19-20": (2, "*/volume-covid19-A-{p:04}_{s}"),
    "COVID-19 Radiography": (1, "<[COVID|Normal|Viral Pneumonia]>/<[COVID|Normal|Viral Pneumonia]>-{p}"),
    "crossMoDA": (1, "*/crossmoda2022_[etz|ldn]_{p}_ceT1"),
    "DDSM": (4, "<[benign|cancer]>/<[A|B|C|D]>_1{p:03}_1.[LEFT|RIGHT]_[CC|MLO]"),
    "DeepLesion": (5, "*/{p:06}_0[1|2|3]_0[1|2]_[0|1]##"),
    "Duke OCT": (8, "*/Subject_{p:02}_{s:02}"),
    "EchoNet-Dynamic": (1, "*/0X[1|2|A|F]%%%%%%%%%%%%%%"),
    "EyePACS": (2, "[0|1|2]/{p}_[left|right]"),
    "FLARE22": (1, "*/FLARE22_Tr_{p:04}"),
    "HAM10000": (1, "[mel|nv|bcc]/ISIC_0024{p:03}"),
    "HC18": (2, "*/{p:03}_[|2|3]HC"),
    "HECKTOR": (1, "*/[CHUM|CHUP|CHUS|CHUV|HGJ|HMR|MDA]-{p:03}"),
    "HNTS-MRG": (2, "*/{p}_[pre|mid]RT"),
    "HyperKvasir": (1, f"[cecum|polyps]/{HEX8}-%%%%-4%%%-[8|9|a|b]%%%-{HEX8}%%%%"),
    "IDC": (8, "[0|1]/<[8|9|10|12]###>_idx5_x[1|2]#[0|5]1_y[1|2]#[0|5]1"),
    "INbreast": (4, f"[benign|malignant]/2[0|2|4]######_<{HEX8}{HEX8}>_MG_[L|R]_[CC|ML]_ANON"),
    "ISBI 2015 MS": (4, "*/study{p:02}_{s:02}"),
    "ISLES 2022": (1, "*/sub-strokecase{p:04}_ses-0001"),
    "IXI": (1, "*/IXI{p:03}-[Guys|HH|IOP]-[0|1]###-T1"),
    "JSRT": (1, "*/JPC[LN|NN]{p:03}"),
    "Kermany OCT": (6, "<[CNV|DME|DRUSEN|NORMAL]>/<[CNV|DME|DRUSEN|NORMAL]>-<[1|4|9]######>-{s}"),
    "Kermany's normal radiographs": (2, "*/<[|NORMAL2-]>IM-{p:04}-0001[|-0001|-0002]"),
    "Kermany's pneumonia": (3, "[bacteria|virus]/person{p}_[bacteria|virus]_{n}"),
    "KiTS": (1, "*/case_{p:05}"),
    "Knee OA": (2, "[0|1|2]/<9######>[L|R]"),
    "Kvasir-SEG": (1, "*/cju[0|1|2|3|5|7]????????0[799|801|835|855|987|993]????????"),
    "LC25000": (1, "<[aca|n]>/colon<[aca|n]>{p}"),
    "LCTSC": (1, "*/LCTSC-S[1|2|3]-{p:03}"),
    "LGG": (8, f"*/TCGA_<[CS|DU|FG|HT]_[4|5|7]###_{DATE}>_{{s}}"),
    "LIDC-IDRI": (6, "*/LIDC-IDRI-{p:04}_nodule[0|1]_slice{s}"),
    "LiTS in slices": (8, "*/volume-{p}_[4|5|6]#"),
    "LUMIERE": (4, "*/Patient-{p:03}_week-0##"),
    "LUNA16": (1, f"*/{UID}"),
    "M&Ms": (1, "*/@#@#@#_sa"),
    "M&Ms in folders": (1, "<@#@#@#>/*/<@#@#@#>_sa"),
    "M&Ms-2": (4, "*/{p:03}_[SA|LA]_[ED|ES]"),
    "MAMA-MIA": (1, "*/[DUKE_{p:03}|ISPY1_1{p:03}|ISPY2_[1|4|7]#####|NACT_{p:02}]"),
    "Malaria": (6, f"[parasitized|uninfected]/C{{p}}P<#>thinF_IMG_<{DATE}>_1#####_cell_{{n}}"),
    "MIMIC-CXR": (4, f"[normal|edema]/p1<[0|1|2|3]>/p1<[0|1|2|3]><######>/s5#######/{HEX8}-{HEX8}-{HEX8}"),
    "Montgomery and Shenzhen": (1, "*/[MCU|CHN]CXR_{p:04}_[0|1]"),
    "MosMed": (1, "[CT-0|CT-1|CT-2]/study_{p:04}"),
    "MSD": (1, "*/hippocampus_{p:03}"),
    "MURA": (4, "[negative|positive]/patient{p:05}/study[1|2]/image{s}"),
    "NLST": (3, "*/1{p:05}_01-02-[1999|2000|2001]"),
    "NSCLC-Radiomics": (1, "*/LUNG1-{p:03}"),
    "NSCLC Radiogenomics": (1, "*/[R01|AMC]-{p:03}"),
    "OASIS-1": (8, "<[demented|healthy]>/OAS1_{p:04}_MR1_mpr-[1|2|3]_1[0|1|2]#"),
    "OASIS-2": (3, "*/OAS2_{p:04}_MR{s}"),
    "OASIS-3": (3, "*/OAS3{p:04}_MR_d[0|1|2]###"),
    "OSIC": (6, "*/ID00{p:03}637202<###############>_{s}"),
    "PAD-UFES-20": (3, "[ACK|BCC|MEL]/PAT_{p}_{n}_###"),
    "PadChest": (1, f"[normal|abnormal]/[1|2|3]{'#' * 36}_??????"),
    "PANDA in tiles": (8, f"<[0|1|2]>/<{HEX8 * 4}>_{{s}}"),
    "PAPILA": (2, "<[healthy|glaucoma]>/RET{p:03}[OD|OS]"),
    "PI-CAI": (2, "*/10{p:03}_1000{n:03}"),
    "PROMISE12": (1, "*/Case{p:02}"),
    "PROSTATEx": (3, "[benign|significant]/ProstateX-{p:04}-Finding{s}"),
    "RibFrac": (1, "*/RibFrac{p}"),
    "RSNA mammography": (4, "<[0|1]>/<[1|2|5]####>_[1|4|7]########"),
    "SIPaKMeD": (6, "<[dys|koi]>/{p:03}_{s:02}"),
    "SPIDER": (3, "*/{p}_[t2|t2_SPACE]"),
    "Sunnybrook": (8, "*/SC-<[HF-I|HF-NI|HYP|N]>-{p:02}-IM-0001-0[0|1|2][2|4|6|8]0"),
    "Synapse": (8, "*/case{p:04}_slice{s:03}"),
    "TCGA in tiles": (6, "<[MSI|MSS]>/blk-@@@@@@@@@@@@-TCGA-<[AA|CM|G4]-####>-01Z-00-DX1"),
    "TopCoW": (1, "*/topcow_ct_{p:03}"),
    "TotalSegmentator": (1, "*/s{p:04}"),
    "UCSF-BMSR": (3, "*/100{p:03}[A|B|C]"),
    "UCSF-PDGM": (2, "*/UCSF-PDGM-{p:04}[|_FU0##d]"),
    "UK Biobank": (2, "*/<[1|2|3|4|5]######>_20252_[2|3]_0"),
    "UPenn-GBM": (2, "*/UPENN-GBM-{p:05}_[11|21]"),
    "UW-Madison": (8, "*/case{p}_day[0|12|20]_slice_{s:04}_266_266_1.50_1.50"),
    "VerSe": (1, "*/sub-[verse|gl]{p:03}_dir-[ax|sag]"),
    "Vestibular-Schwannoma-MC-RC": (3, "*/VS-MC-RC-{p:03}_199#-0[1|4|8]-1#"),
    # Not of one data set, but common.
    "a site and a patient": (1, "*/10[1|2|3|4|5]-{p:03}"),
    "a site, a patient and a visit": (3, "*/10<[1|2|3|4|5]>-{p:03}_V{s}"),
    "a visit and a patient": (6, "*/{s:03}-<[2|4|6|8]>{p:02}"),
    "pt for a patient": (2, "*/pt_{p}_{s}"),
}
# The names do not tell whether they start with a site or with a patient, so a whole site may form one group.
BY_SITE = {"BraTS 2018", "HECKTOR", "a site and a patient", "a site, a patient and a visit"}
# Taking the wrong one of two readings would leak, or let one site decide the split.
ASKED = {"NSCLC Radiogenomics", "a visit and a patient"}
_ALPHABETS = {"#": string.digits, "%": "0123456789abcdef", "@": string.ascii_uppercase}
_ALPHABETS["?"] = string.ascii_lowercase + string.digits


def _drawn(pattern, seed):
    draw = random.Random(seed)
    while "[" in pattern:
        pattern = re.sub(r"\[([^][]*)]", lambda found: draw.choice(found[1].split("|")), pattern)
    return re.sub("[#%@?]", lambda found: draw.choice(_ALPHABETS[found[0]]), pattern)


def patients_of(scheme, count, seed=0):
    """Return the patient of each path, which lacks its suffix."""
    (most, pattern), patients = SCHEMES[scheme], {}
    for patient in range(1, count + 1):
        own = re.sub("<(.*?)>", lambda found, at=patient: _drawn(found[1], f"{seed} {at} {found[1]}"), pattern)
        for scan in range(1, random.Random(f"{seed} {patient}").randint((most + 1) // 2, most) + 1):
            path = _drawn(own, f"{seed} {patient} {scan}").format(p=patient, s=scan, n=len(patients))
            patients.setdefault(path, patient)
    return patients
