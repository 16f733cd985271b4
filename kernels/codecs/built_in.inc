// One line for each codec: the function in its folder that gives its CodecInfo.
KVTRIE_CODEC(RawCodecInfo)
KVTRIE_CODEC(ExactCodecInfo)
KVTRIE_CODEC(LadderCodecInfo)
KVTRIE_CODEC(TurboCodecInfo)
KVTRIE_CODEC(PredictiveCodecInfo)
KVTRIE_CODEC(ResidualCodecInfo)
KVTRIE_CODEC(TokensCodecInfo)
KVTRIE_CODEC(TokenIdsCodecInfo)
