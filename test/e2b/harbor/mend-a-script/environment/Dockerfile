FROM debian:12
COPY bin /opt/tools/bin
RUN useradd --create-home builder \
 && chmod 755 /opt/tools/bin/total \
 && chown -R builder /opt/tools
ENV PATH=/opt/tools/bin:$PATH UNIT="metres of rope"
USER builder
