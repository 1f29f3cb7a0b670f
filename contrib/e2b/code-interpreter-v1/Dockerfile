# The template that E2B's code interpreter asks for by default. It needs only ipykernel; the rest is what code tends to import.
FROM base

USER root
RUN pip install --no-cache-dir \
      bash_kernel beautifulsoup4 ipykernel matplotlib numpy openpyxl pandas pillow requests scikit-learn scipy seaborn sympy \
 && python3 -m bash_kernel.install --prefix /usr/local

# This makes the cache of fonts, which would hold up the first plot. Kernels run as root.
RUN python3 -c 'import matplotlib.pyplot'

USER user
