"""A Streamlit app with metrics, a chart and a table, which follow a slow query."""

import time

import pandas as pd
import streamlit as st

from benchmarks.corpus import datasets

st.set_page_config(page_title="Trade report", layout="wide")
st.title("Trade report")
for column, total in zip(st.columns(len(datasets.TOTALS)), datasets.TOTALS, strict=True):
    column.metric(total["label"], total["value"])

with st.spinner("Querying…"):
    time.sleep(0.5)
    ports = pd.DataFrame(datasets.PORTS)

left, right = st.columns(2)
left.bar_chart(ports, x="name", y="tonnes")
right.dataframe(ports)
