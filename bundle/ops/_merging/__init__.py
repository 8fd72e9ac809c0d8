"""Operations that make one checkpoint of several."""
